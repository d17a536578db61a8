"""nano as it is after a step, for a student who is stuck."""

from grading.exercises import TUTORIALS

HANDED_OUT = TUTORIALS / "nano" / "snapshots"
"""A hand-out has no reference to make them from, only those that the lecturer chose."""


def name_of(step):
    return f"nano_after_step_{step}.py"


def source_after(step):
    from nano import steps

    if step not in range(len(steps.STEPS) + 1):
        raise LookupError(f"there is no snapshot {step}; they are 0 to {len(steps.STEPS)}")
    if steps.REFERENCE.exists():
        return steps.snapshot(step)
    if not (HANDED_OUT / name_of(step)).exists():
        raise LookupError(f"this hand-out has no snapshot {step}: ask your lecturer for it")
    return (HANDED_OUT / name_of(step)).read_text(encoding="utf-8")


def write_snapshot(step, folder):
    """Into a file of its own, and never over one: the student may have gone on in it."""
    path, source = folder / name_of(step), source_after(step)
    if path.exists():
        raise FileExistsError(f"{path} exists already, and is left as it is")
    path.write_text(source, encoding="utf-8")
    print(f"Wrote {path}\nYour nano.py is as it was. Copy into it the functions that you need.")
