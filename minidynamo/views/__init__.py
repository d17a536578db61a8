"""Views of the record of events. Only the API imports them.

explanation.py     `explain` and `watch`, which record calls and offer all of the views below
entries.py         sorts the record into one story for each cache entry
calls.py           and into one for each call
text.py            each event in words, with the help of listings.py and folding.py
logs.py            the same words on `logging`, as things happen
diagrams/          a picture of each stage, in the visual language of drawing.py
report/, steps.py  the HTML page, and the steps of tracing that it shows
redaction.py       the copy of a record that is saved, which holds only what vocabulary.py allows
files.py           writes reports and diagrams, and never over a file of the user's
diff.py            what differs between two records
dump.py            generated code as files, for a debugger
command_line.py    `minidynamo run`
"""
