import pytest

from labkit.lab import parameters

SCHEMA = parameters.declared("""
scale: str = "cpu"
seed: int = 0
rate: float = None
fast: bool = False
sizes: list[int] = None
model: "str or dict" = None
out: str = None
""")


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("seed", "3", 3),
        ("rate", "1e-3", 0.001),
        ("rate", "None", None),
        ("fast", "false", False),
        ("sizes", "[16, 48]", [16, 48]),
        ("model", "org/name", "org/name"),
        ("model", '{"model": "m", "prices": [1, 2]}', {"model": "m", "prices": [1, 2]}),
        ("out", 2024, "2024"),
    ],
)
def test_text_gets_its_declared_type(name, given, expected):
    assert parameters.check({name: given}, SCHEMA) == {name: expected}


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("seed", "x"),
        ("seed", 1.5),
        ("seed", True),
        ("seed", -1),
        ("rate", "nan"),
        ("sizes", "[a]"),
        ("scale", "big"),
        ("sede", 1),
    ],
)
def test_an_unknown_or_ill_typed_parameter_is_named(name, given):
    with pytest.raises(ValueError, match=f"parameter '{name}'"):
        parameters.check({name: given}, SCHEMA)


@pytest.mark.parametrize(
    "settings", [{"api_key": "sk-1"}, {"api_key_env": "sk-1"}, {"base_url": "http://u:sk-1@127.0.0.1"}]
)
def test_a_key_among_the_parameters_is_refused_and_not_repeated(settings):
    with pytest.raises(ValueError, match="api_key_env") as refusal:
        parameters.check({"model": {"model": "m"} | settings}, SCHEMA)
    assert "sk-1" not in str(refusal.value)


def test_the_users_own_code(tmp_path):
    (tmp_path / "mine.py").write_text("def grade(reply, answer): return 0.5")
    assert parameters.load_code(f"{tmp_path}/mine.py:grade")("", "") == 0.5
    with pytest.raises(ValueError, match="no function named 'other'"):
        parameters.load_code(f"{tmp_path}/mine.py:other")
