"""Views of the record of events. Only the API imports them.

explanation.py     `explain`, which records one call and offers all of the views below
entries.py         sorts the record into one story for each cache entry
text.py            each event in words, with the help of listings.py and folding.py
logs.py            the same words on `logging`, as things happen
drawing.py         the visual language of graph_diagram.py and guard_diagram.py
"""
