"""What `check.py` is made of. No chapter needs you to have read it.

exercises.py    lists the checks of the chapters, the steps and the labs, and their files
verdicts.py     runs one check on one file of answers, and says how that went
isolation.py    gives a check a process of its own, and a time limit
submissions.py  finds the answers in what a class has handed in, and grades each student
results.py      the points as a table, and as JSON
snapshots.py    gives a student who is stuck nano as it is after a step
"""
