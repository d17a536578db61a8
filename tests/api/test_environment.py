import pytest

from minidynamo import settings


@pytest.mark.parametrize(
    "meant, spellings",
    [(True, ["1", "True", " ON ", "'yes'", "2"]), (False, ["", "0 ", "false", '"Off"', "None"])],
)
def test_a_switch_as_people_type_it(monkeypatch, meant, spellings):
    for typed in spellings:
        monkeypatch.setenv("MINIDYNAMO_STRICT", typed)
        assert settings.is_on("MINIDYNAMO_STRICT") is meant, typed


def test_a_switch_that_is_neither_on_nor_off_is_named(monkeypatch):
    monkeypatch.setenv("MINIDYNAMO_STRICT", "flase")
    with pytest.raises(ValueError, match=r"MINIDYNAMO_STRICT must be .* not 'flase'"):
        settings.is_on("MINIDYNAMO_STRICT")


@pytest.mark.parametrize(
    "meant, spellings",
    [
        ([], ["0", "OFF", " none", "''"]),
        ("every channel", ["ALL", "1", "true"]),
        (["guards", "graph_breaks"], ['"Guards, graph-breaks"', "+guards;graph_breaks "]),
    ],
)
@pytest.mark.needs("views")
def test_log_channels_as_people_type_them(monkeypatch, meant, spellings):
    from minidynamo.views import logs

    meant = [*logs.CHANNELS] if meant == "every channel" else meant
    try:
        for typed in spellings:
            monkeypatch.setenv("MINIDYNAMO_LOGS", typed)
            logs.set_logs(settings.variable("MINIDYNAMO_LOGS"))
            assert logs._enabled == meant, typed
    finally:
        logs.set_logs("")
