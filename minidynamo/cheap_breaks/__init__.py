"""A plug-in that makes graph breaks cost less. It fills the table of `rewrite/hand_off.py`.

liveness.py       a break hands on only the locals that may still be read
onlookers.py      unless a callee might read the others
loops.py          finds the loops of a function
payoff.py         what a graph would gain, and what a break costs
unrolling.py      a long loop is compiled one turn at a time, or left to NumPy
ledger.py         adds up the gains and costs of a function that has breaks
native_loops.py   a loop that does not pay runs natively, rather than break on each turn
loop_stubs.py     the bytecode of such a loop

Without it a break hands on every local, and a break stub is always one instruction.

Two modules save a cut: plain_custom_ops.py the breaks around a custom op that has no effects, and
waiting_writes.py the graph between each two in-place ops of a loop.
"""
