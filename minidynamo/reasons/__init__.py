"""Plug-in: a break inside a library is told in terms of the call that the user wrote.

Without it, `vmap` is reported as the lock that it happens to take first.

    library_calls   which call that was, and the reason that names it
    public_names    what a user calls a function or a class
"""
