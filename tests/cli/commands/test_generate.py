import io
import re
import sys

import pytest

from tests.llm import folders
from tilewright import llm
from tilewright.cli.main import main


def test_it_answers_and_chats_as_the_python_api_does(tmp_path, monkeypatch, capsys):
    model = llm.load(folders.recurrent(tmp_path))

    def run(*arguments, typed="", status=0):
        monkeypatch.setattr(sys, "argv", ["tilewright", "generate", str(tmp_path), *arguments])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_:
            main()
        assert exit_.value.code == status
        return capsys.readouterr()

    printed = run("Hi", "--max-tokens=9", "--temperature=20", "--seed=3")
    assert printed.out == "".join(model.generate("Hi", max_tokens=9, temperature=20, seed=3)) + "\n"
    speeds = r"prompt: 7 tokens, \d+ tokens/s; answer: 9 tokens, [\d.]+ tokens/s\n"
    assert re.fullmatch(speeds, printed.err)

    printed = run("-", "--raw", "--max-tokens=3", typed="a\nb")
    assert printed.out == "".join(model.generate("a\nb", raw=True, max_tokens=3)) + "\n"

    printed, chat = run("--system=Hm", "--max-tokens=3", typed="One\n\nTwo\n"), model.chat("Hm")
    assert printed.out == "".join(
        "".join(chat.send(x, max_tokens=3)) + "\n" for x in ("One", "Two")
    )
    assert "reused" in printed.err.splitlines()[1]

    assert "the context length of 9" in run("Hi", "--context-length=9", status=1).err
