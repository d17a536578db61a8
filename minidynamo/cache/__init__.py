"""Where compiled code is kept, and whether a frame is compiled at all.

code_cache.py    a cache for each place where compiled code can start, and its entries
requests.py      one call that no entry fitted, on its way to a new entry
recompiles.py    why the earlier entries did not fit, and the recompile limit
skip_rules.py    the frames that are not worth compiling
fallbacks.py     the warnings for code that runs uncompiled
gc_pause.py      one frame is compiled at a time, with the garbage collector off
"""
