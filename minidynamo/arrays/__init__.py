"""The plug-in for NumPy programs.

A NumPy call is recorded as it is, and real NumPy says what it gives, so there are no rules of ours
for dtypes, scalars or views. Dynamo translates NumPy to torch instead, in `torch._numpy`.

    models.py              fills the core's tables
    fake_array.py          an array without data
    reading.py             an array from outside becomes a variable, with guards
    variable.py            what operators and attributes do with that
    functions.py           the calls that are recorded
    probes.py              how NumPy is asked what one gives
    recording.py           it becomes a node
    effects.py             what it means for failures and overlapping inputs
    kernels/               the backend

For special cases: moving_views.py, error_modes.py, temporaries.py, user_lines.py and
repeated_warnings.py.
"""
