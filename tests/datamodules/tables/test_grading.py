import pytest

from datamodules.tables.grading import is_correct


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("It is in **FRANCE**.", "France"),
        ("France's capital", "france"),
        ("the U.S.A., I think", "USA"),
        ("Guinea Bissau", "Guinea-Bissau"),
        ("Co\u0302te d\u2019Ivoire", "C\u00f4te d'Ivoire"),
        ("South\nAfrica", "South Africa"),
        ("About 1,000.", "1000.0"),
        ("In 1914-1918", "1918"),
        ("It costs $5", "5"),
        ("首都は東京です", "東京"),
    ],
)
def test_case_and_punctuation_are_ignored(reply, gold):
    assert is_correct(reply, ["Atlantis", gold])


@pytest.mark.parametrize(
    ("reply", "gold"),
    [
        ("Nigeria", "Niger"),
        ("South of Africa", "South Africa"),
        ("15", "5"),
        ("5.5", "5"),
        ("5.5", "55"),
        ("-5", "5"),
        ("1,000", "1"),
        ("C", "C++"),
        ("भारतीय", "भारत"),
        ("", "?"),
    ],
)
def test_a_part_of_a_word_or_number_is_not_enough(reply, gold):
    assert not is_correct(reply, [gold])
