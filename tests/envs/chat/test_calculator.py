import pytest

import workbench as wb


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("2 + 3 * 4", "14"),
        (" (2 + 3)\n× 4", "20"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.666666666666667"),
        ("$12,300 ÷ 100", "123"),
        ("-2^2 + 7 % 4 + 7 // 2", "2"),
        ("99999999999 * 99999999999", "9999999999800000000001"),
        ("max(1,200) + sqrt(16) + round(2.567, 1)", "206.6"),
        ("4 ** 0.5 + 2 ** -1", "2.5"),
        ("1 ** 10 ** 100", "1"),
    ],
)
def test_it_works_out_arithmetic(expression, value):
    assert wb.calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("1 / 0", "division by zero"),
        ("9 ** 9 ** 9", "too large"),
        ("0.5 ** -(10 ** 9)", "too large"),
        ("1e999", "too large"),
        ("1+" * 300 + "1", "longer than"),
        ("sqrt(-1)", "domain|nonnegative"),
        *[
            (text, "not arithmetic")
            for text in (
                "",
                "2 +",
                "x",
                "len('a')",
                "(1).real",
                "'a' * 3",
                "True + 1",
                "(-1) ** 0.5",
                "1 << 9",
                "abs()",
            )
        ],
    ],
    ids=lambda value: value[:20],
)
def test_it_refuses_anything_else(expression, complaint):
    with pytest.raises(ValueError, match=complaint):
        wb.calculator(expression)
