import codecs
import random
from pathlib import Path

import numpy as np
import pytest

from llama_cpp import llama_cpp as raw
from llama_cpp import llama_grammar
from llama_cpp._errors import GrammarError
from llama_cpp._limits import limits
from llama_cpp._native.grammar import Grammar
from llama_cpp.llama_grammar import LlamaGrammar
from tests.sampling.tools import accepts, llama_cpp_chain, preferring, sampler, vocabulary
from tests.support import models

SHIPPED = sorted(Path(models.vocab("llama-spm")).parents[1].glob("grammars/*.gbnf"))


def assert_same_walk(model, text, rows, **options):
    """With one seed, two masks that differ soon lead to different tokens."""
    theirs = raw.llama_sampler_init_grammar(model.vocab, text.encode(), b"root")
    assert theirs, text
    steps = theirs, raw.llama_sampler_init_top_k(options["top_k"]), raw.llama_sampler_init_dist(3)
    with (
        llama_cpp_chain(*steps) as pick,
        sampler(model, grammar=Grammar(text), seed=3, temperature=1, top_p=1, min_p=0, **options) as ours,
    ):
        for step, row in enumerate(rows):
            token = ours.sample(row)
            assert token == pick(row), (text, step)
            if token in model.end_tokens:
                break


def test_llama_cpps_own_grammars_on_a_real_vocabulary():
    assert len(SHIPPED) >= 5
    with vocabulary(models.vocab("llama-spm")) as model:
        rows = np.random.default_rng(1).normal(0, 1, (12, model.n_vocab)).astype(np.float32)
        rows[:, 3 + 0x80 : 3 + 0x100] = -np.inf  # llama.cpp lets some invalid UTF-8 through
        for path in SHIPPED:
            assert_same_walk(model, path.read_text(encoding="utf-8"), rows, top_k=40)


def random_grammar(choose):
    def item(rule, depth):
        kind = choose.randrange(7 if depth < 2 else 5)
        if kind >= 5:
            text = f"( {body(rule, depth + 1)} )"
        elif kind == 4 and rule < 3:
            text = f"r{choose.randint(rule + 1, 3)}"
        else:
            text = choose.choice(['"a"', '"ab"', "[a-c]", "[^\\x00-`d-\\U0010FFFF]", '"\\x62\\n"', "[-c]"])
        return text + choose.choice(["", "", "", "?", "*", "+", "{2}", "{1,3}", "{2,}", "{ 0, 2 }", "{0}", "+?"])

    def sequence(rule, depth):
        # It begins with a terminal, for llama.cpp cannot repeat what may be empty.
        tail = [item(rule, depth) for _ in range(choose.randrange(3))] + ["root"] * (choose.random() < 0.1)
        return " ".join([choose.choice(["[b-d]", '"c"', "<[100-101,120]>", "<[121]>"]), *tail])

    def body(rule, depth):
        return " | ".join(sequence(rule, depth) for _ in range(choose.randint(1, 3)))

    return "".join(f"{name} ::= {body(rule, 0)} # note\n" for rule, name in enumerate(["root", "r1", "r2", "r3"]))


def test_random_grammars_against_llama_cpp(model):
    choose = random.Random(7)
    rows = np.random.default_rng(2).normal(0, 1, (14, model.n_vocab)).astype(np.float32)
    rows[:, 128:256] = -np.inf
    for _ in range(500):
        assert_same_walk(model, random_grammar(choose), rows, top_k=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "blank"),
        (" \n# nothing\n", "blank"),
        ('other ::= "a"', "no rule named 'root'"),
        ('root ::= "a', 'line 1, column 10.*" is never closed'),
        ('\r\nroot ::= "é" [a', r"line 2, column 14.*\[ is never closed"),
        ('root ::= ("a"\n\n', "line 1, column 10.*never closed"),
        ('root ::= "a")', "column 13"),
        ('root ::= "a"\n  | "b"', "line 2, column 3.*needs parentheses"),
        ('root = "a"', "column 6.*expected ::="),
        ("root ::= x\nx ::= y", "line 2, column 7.*'y' is not defined"),
        ('root ::= "a\0b"', "column 12.*NUL"),
        ('root ::= "\ud800"', "column 11.*invalid UTF-8"),
        (r'root ::= "\d"', "column 11.*unknown escape"),
        (r'root ::= "\u12"', "4 hexadecimal digits"),
        (r'root ::= "\x', "2 hexadecimal digits"),
        ('root ::= "a"{5,2}', "column 13.*upper bound is below"),
        ("root ::= *", "nothing to repeat"),
        ("root ::= <nonsense>", "not a single token"),
        ("root ::= <[5-2]>", "backwards"),
        ('root ::= root "a" | "b"', "'root' is left-recursive"),
        ('root ::= a\na ::= b (a "x")?\nb ::= c\nc ::= " "*', "line 2.*'a' is left-recursive"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_place_and_in_silence(model, capfd, text, message):
    capfd.readouterr()
    with pytest.raises(GrammarError, match=message):
        sampler(model, grammar=Grammar(text))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= "a"{0,2500}', "a" * 2500, "a" * 2501),
        ('root ::= ("a"?)* "b"', "aab", "aa"),
        ('root ::= "' + "a" * 5000 + '"', "a" * 5000, "a" * 4999),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "a", "b"),
        ("root ::= r0\n" + "".join(f"r{i} ::= r{i + 1}\n" for i in range(50000)) + 'r50000 ::= "a"', "a", "b"),
        ('root ::= "(" root ")" | ""', "(" * 3000 + ")" * 3000, "(()"),
        ("root ::= [^é]+", "è😀", "è😀é"),
        ("root ::= .*", "\U0010ffff".encode(), b"\xed\xa0\x80"),
        ("root ::= .*", "é".encode(), "é".encode()[:1]),
        ("root ::= .*", "\u0800".encode(), b"\xe0\x80\x80"),
        ('\ufeffroot ::= x x\r\nx ::= "a" # note\r\n', "aa", "a"),
    ],
    ids=range(11),
)
def test_languages(model, text, good, bad):
    assert accepts(model, text, good)
    assert not accepts(model, text, bad)


def test_the_place_in_the_grammar_survives_when_its_tables_are_cleared(model):
    # Each letter makes 2,000 new stacks, so the tables are started afresh several times.
    wide = " | ".join(f'"a" [{chr(0x100 + index)}]?' for index in range(1000))
    text = f'root ::= "(" root ")" | ({wide}){{400}}'
    assert accepts(model, text, "((" + "a" * 400 + "))")
    assert not accepts(model, text, "((" + "a" * 400 + ")")


def test_dead_ends_say_why(model):
    with pytest.raises(GrammarError, match="allows no token"):
        accepts(model, r"root ::= [^\x00-\U0010FFFF]", "A")
    banned = preferring(model, 66)
    banned[65] = -np.inf
    with sampler(model, grammar=Grammar('root ::= "A"')) as picker:
        with pytest.raises(GrammarError, match="banned"):
            picker.sample(banned)
        assert picker.sample(preferring(model, 66)) == 65


def test_a_token_chosen_elsewhere_moves_the_grammar_on(model):
    with sampler(model, grammar=Grammar('root ::= "AB"')) as picker:
        for refused in (66, model.eos):
            with pytest.raises(GrammarError, match="does not allow"):
                picker.accept(refused)
        picker.accept(65)
        assert picker.sample(preferring(model, 65)) == 66


def test_a_finished_grammar_ends_despite_ignore_eos(model):
    with sampler(model, temperature=0, ignore_eos=True, grammar=Grammar('root ::= "A"{1,2}')) as picker:
        assert [picker.sample(preferring(model, model.eos)) for _ in range(3)] == [65, 65, model.eos]


@pytest.mark.parametrize(
    ("limit", "value", "text"),
    [
        ("grammar_bytes", 10, 'root ::= "abc"'),
        ("grammar_depth", 2, 'root ::= ((("abc")))'),
        ("grammar_steps", 300, 'root ::= "abc" | "abd" | "abe"'),
    ],
)
def test_each_limit_is_adjustable(model, monkeypatch, limit, value, text):
    assert accepts(model, text, "abc")
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(GrammarError, match=limit):
        accepts(model, text, "abc")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_a_file_reads_the_same_however_it_was_saved(model, tmp_path, newline, mark, encoding):
    path = tmp_path / "g.gbnf"
    path.write_bytes(mark + '# note\nroot ::= x "\n"\nx ::= "é"\n'.replace("\n", newline).encode(encoding))
    assert accepts(model, LlamaGrammar.from_file(path)._grammar, "é\n")


@pytest.mark.parametrize(("data", "message"), [(None, "Cannot read"), (b"", "empty"), (b'\nx ::= "\xe9"', "Line 2")])
def test_a_bad_file(tmp_path, data, message):
    path = tmp_path / "g.gbnf"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(GrammarError, match=message):
        LlamaGrammar.from_file(path)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("ARITHMETIC", "(a1 +b)*2= 7\n", "1=2+3\n"),
        ("C", "int f(int x){if(x<1){return -x;}}", "void f(){}"),
        ("JSON", '{"a": [1.5e3, null]}', "[1]"),
        ("JSON_ARR", "[\n1,\n{}]", "[1]"),
        ("LIST", "- a\n- b\n", "- a"),
    ],
)
def test_the_ready_made_grammars(model, name, good, bad):
    text = getattr(llama_grammar, f"{name}_GBNF")
    assert accepts(model, text, good)
    assert not accepts(model, text, bad)


def test_a_named_token_is_matched_by_its_id(model):
    (start,) = model.tokenize(b"<|im_start|>", False, True)
    text = 'root ::= <|im_start|> !<|im_start|> "z"'
    assert accepts(model, text, [start, 65, *b"z"])
    assert not accepts(model, text, [start, start, *b"z"])
    assert not accepts(model, text, b"<|im_start|>Az")
