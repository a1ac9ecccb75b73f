"""GBNF means what it does in llama.cpp, which has no lexer."""

import re
from itertools import product
from random import Random

import pytest

from corral.chat.conversation import OutputFormat
from corral.chat.grammar.gbnf import gbnf_to_lark
from corral.chat.grammar.reply import answer_grammar
from corral.chat.tools.schemas import MOST_CHARACTERS
from corral.errors import InvalidRequest

ARITHMETIC = r"""
root ::= (expr "=" ws term "\n")+
expr ::= term ([-+*/] term)*
term ::= [a-z]+ ws | "(" ws expr ")" ws  # A comment.
ws ::= [ \t\n]*
"""
LISTS = r"""
root ::= text | "[" ws (root ("," ws root)*)? "]" ws
text ::= "\"" ([^"\\] | "\\" ["\\n])* "\"" ws
ws ::= | " " | "\n" [ \t]{0,20}
"""


def gbnf(text):
    return answer_grammar(OutputFormat("gbnf", text, "grammar"))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (ARITHMETIC, "a+(b)=c\n", "a+=c\n"),
        (LISTS, '["a\\"", []]', '["a"'),
        ('root ::= w " is " w\nw ::= [a-z ]+', "a is b", "a b"),
        ('root ::= [0-9]+ t\nt ::= "0" "x" | "0" t', "100x", "0x"),
        ('root ::= .* "</a>"', "x\n</a>", "x"),
        (r'root ::= "\u00e9\x41" [\]^-] [^a-c]{2}', "éA^dd", "éA^da"),
    ],
)
def test_sentences(speaker, grammar, good, bad):
    assert speaker.allows(gbnf(grammar), good)
    assert not speaker.allows(gbnf(grammar), bad)


@pytest.mark.thorough
def test_recursive_grammars_agree_with_regular_expressions(speaker):
    def draw(random, depth):
        if not depth:
            return random.choice(['"a"', '"b"', '"ab"', '"aab"', "[ab]"])
        form = random.choice(["({} {})", "({} | {})", "({})*", "({})?", "({}){{1,2}}"])
        return form.format(draw(random, depth - 1), draw(random, depth - 1))

    texts = ["".join(text) for size in range(1, 6) for text in product("ab", repeat=size)]
    for seed in range(25):
        random = Random(seed)
        loop, end = draw(random, 2), draw(random, 2)
        grammar = gbnf(f"root ::= {loop} root | {end}")
        pattern = re.sub('[" ]', "", f"({loop})*{end}")
        for text in texts:
            assert speaker.allows(grammar, text) == bool(re.fullmatch(pattern, text)), (seed, text)


def test_a_string_stays_one_lexeme():
    assert re.search(r"^r1: T\d+$", gbnf_to_lark(LISTS), re.MULTILINE)


@pytest.mark.parametrize(
    "grammar",
    ["root ::= root", "root ::= " + "(" * 5000, f'root ::= "{"a" * MOST_CHARACTERS}"'],
    ids=["no sentence", "too deep", "too long"],
)
def test_refusals(speaker, grammar):
    with pytest.raises(InvalidRequest, match="grammar cannot be enforced"):
        speaker.matcher(gbnf(grammar))
