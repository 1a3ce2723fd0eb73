from tests.frontend.operator_table import PAGE, current_page


def test_the_documented_operators_are_the_registered_ones():
    assert PAGE.read_text() == current_page(), "run python -m tests.frontend.operator_table"
