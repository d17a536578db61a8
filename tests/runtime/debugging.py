import io
import os
import pdb
import re
import sys


def debug(commands, function, *args):
    """Run a real pdb session. Returns the result, each stop's file, and all that pdb printed."""
    output, before = io.StringIO(), sys.gettrace()
    script = io.StringIO("".join(f"{command}\n" for command in commands))
    session = pdb.Pdb(stdin=script, stdout=output, nosigint=True, readrc=False)
    try:
        result = session.runcall(function, *args)
    finally:
        session.clear_all_breaks()
        sys.settrace(before)
    stops = re.findall(r"> (\S.*?)\(\d+\)\S+\(\)", output.getvalue())
    return result, [os.path.basename(each) for each in stops[1:]], output.getvalue()
