"""A plug-in: views of the record of events. The core reaches it only through tables.

explanation.py     `explain` and `watch`, which record calls and offer all of the views below
watching.py        runs frames while somebody watches, and writes the stories of calls.py
step_recording.py  follows the tracer, and notes its state at each instruction
records.py         adds bytecode, break stubs and resume points to the event of a cache entry
guard_records.py   and its guards, each with its kind and origin
kernel_records.py  and to that of a kernel, its loops and the origin of each line
entries.py         sorts the record by cache entry
text.py            each event in words, with the help of listings.py and folding.py
logs.py            the same words on `logging`, as things happen
diagrams/          a picture of each stage, in the visual language of drawing.py
focus.py           finds the module that a diagram is asked for
report/, steps.py  the HTML page, and the steps of tracing that it shows
redaction.py       the copy of a record that is saved, which holds only what vocabulary.py allows
files.py           writes reports and diagrams, and never over a file of the user's
diff.py            what differs between two records
profiles.py        measures a call, by the labels of labels.py and the counts of costs.py
dump.py            generated code as files, for a debugger, with the help of dump_folder.py
command_line.py    `minidynamo run`
magic.py           `%%minidynamo`, for a notebook's cell
"""
