import pytest

from workbench.dropin.settings import Allowance, settings_for


def test_the_nearest_file_counts_and_overrides_win(tmp_path):
    text = '\ufeff[tool.workbench]\r\ntarget = "A100"\r\nsurvey = true\r\nallow = [{ kind = "race", line = 3 }]'
    (tmp_path / "pyproject.toml").write_text(text, "utf-8")
    settings = settings_for(tmp_path / "tests" / "unit", target="L40S", survey=None)
    assert (settings.target.name, settings.survey, settings.allow) == ("L40S", True, (Allowance("race", line=3),))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("alow = []", "no setting alow"),
        ('allow = ["race"]', "list of tables"),
        ('allow = [{ kind = "deadlock" }]', "cannot be allowed"),
        ('allow = [{ kind = "race", line = "3" }]', "line"),
        ('check = "no"', "true or false"),
        ('target = "V100"', "unknown target"),
        ("target = ", "line 2"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(text, says, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.workbench]\n{text}\n", "utf-8")
    with pytest.raises(ValueError, match=rf"pyproject\.toml: .*{says}"):
        settings_for(tmp_path)


@pytest.mark.parametrize(
    ("rule", "covers"),
    [
        ({}, True),
        ({"kernel": "_norm_*", "file": "ops/*.py", "line": 7}, True),
        ({"kernel": "norm"}, False),
        ({"file": "orm.py"}, False),
        ({"file": "norm.py", "line": 9}, False),
        ({"kind": "uninitialized"}, False),
    ],
)
def test_a_rule_must_match_in_every_field(rule, covers):
    places = [("/lib/ops/norm.py", 7), ("/lib/utils.py", 9)]
    assert Allowance(**{"kind": "race"} | rule).covers("_norm_forward", "race", places) == covers
