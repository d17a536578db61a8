"""Plug-in: the target "c".

c_target.py    prints a kernel as loops with OpenMP pragmas
c_prelude.py   the header that those include
c_library.py   builds them with the system's compiler, and calls them
c_cache.py     keeps what was built on disk
"""
