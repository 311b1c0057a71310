"""Tables."""

import sys

from besgate.cli.output import print_table

ROWS = [(1, "日本語", None), (22, "a long name that goes on", "x\x1b")]


def test_in_a_pipe_a_row_is_one_line_and_wide_characters_line_up(capsys):
    print_table(("ID", "NAME", "END"), [*ROWS, (3, "日本語", True)])
    assert capsys.readouterr().out.splitlines() == [
        "ID  NAME                      END",
        "1   日本語",
        "22  a long name that goes on  x\\x1b",
        "3   日本語                    yes",
    ]


def test_a_terminal_gets_the_widest_column_folded(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "24")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(("ID", "NAME", "END"), ROWS)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "22  a long name    x\\x1b",
        "    that goes on",
    ]
