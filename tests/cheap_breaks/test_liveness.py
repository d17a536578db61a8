from minidynamo.cheap_breaks import liveness
from minidynamo.cpython import decode


def test_a_local_that_only_a_handler_reads_is_live():
    def function(a, b, c):
        try:
            b = a()
        except KeyError:
            return c

    assert liveness.live_locals(decode.decode(function.__code__), 0) == {"a", "c"}
