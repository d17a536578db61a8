"""A plug-in that makes graph breaks cost less. It fills the table of `rewrite/hand_off.py`.

liveness.py       which locals may still be read
dead_locals.py    a break hands on only those
onlookers.py      unless a callee might read the others
native_loops.py   a loop whose graphs cannot pay runs natively, rather than break on each turn
scalar_loops.py   because it works on single numbers
ledger.py         or because it is NumPy's, and its kernels save too little
payoff.py         the estimates behind that
loop_stubs.py     the bytecode of such a loop

Without it a break hands on every local, and a break stub is always one instruction.

Two modules save a cut: plain_custom_ops.py the breaks around a custom op that has no effects, and
waiting_writes.py the graph between each two in-place ops of a loop.

Three make a cut: repeated_turns.py has a long loop with a large body compiled one turn at a time,
array_loops.py stops unrolling a loop of NumPy calls, and many_calls.py a recursion of them.
"""
