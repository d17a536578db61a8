"""Plug-in: what every target must get right. The tests of our own targets use the same cases.

cases.py   the table
trial.py   `extend.conformance`, which runs it on a backend
"""
