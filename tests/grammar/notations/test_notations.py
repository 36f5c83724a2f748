"""GBNF, Lark and regular expressions mean what they mean at home, or are refused when built."""

import random
import re

import lark
import pytest
from notation_support import gbnf_faults, lark_faults, parses, regex_faults
from schema_support import Judge
from support import Prefer, Script, small_tokenizer, tiny_model

from hf_ext import Grammar, GrammarError, GrammarLogitsProcessor, generate
from hf_ext.grammar import matchers
from hf_ext.grammar.grammar import compiled_of
from hf_ext.tokens import vocabulary_of

NESTED = '\nvalue ::= [0-9]+ | "[" value "]"'
IDS = 'root ::= name "_id=" value\nname ::= [a-z_]+' + NESTED
NOTE = 'start: "<note>" BODY "</note>"\nBODY: /.+/'
NOTES = 'start: "<li>" (BODY | start) "</li>"\nBODY: /.+/'
STATES = "\n".join(f's{i} ::= "a" s{(i + 1) % 12} | "(" root ")" s{i}' for i in range(12)) + ' | "."'

pytestmark = pytest.mark.filterwarnings("ignore:This grammar's free text")


def short(value):
    return str(value)[:30]


@pytest.mark.parametrize(("faults", "count"), [(gbnf_faults, 60), (lark_faults, 60), (regex_faults, 60)])
def test_random_grammars_against_their_oracles(faults, count):
    assert [fault for seed in range(count) for fault in faults(random.Random(seed))] == []


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (IDS, ["user_id=7", "a_id_id=[[7]]"], ["_id=7", "user_id=[7"]),
        ('root ::= item "\\n"\nitem ::= value ws\nws ::= [ \\t\\n]*' + NESTED, ["7\n", "[7] \n\n"], ["7", "7\n "]),
        ('root ::= [^。]+ end\nend ::= "。" | "(" end ")"', ["あ、。", "a(b(。)"], ["。", "あ"]),
        ('root ::= .{2,400} end\nend ::= "." | "(" end ")"', ["a..", "a" * 400 + "(.)"], ["a.", "a" * 401 + "."]),
        ('root ::= ws value ws ws\nws ::= | " " | "\\n" [ ]{0,20}' + NESTED, ["7  ", "7\n" + " " * 21], ["7   "]),
        ('root ::= (text group?)*\ntext ::= [^()]+\ngroup ::= "(" root ")"', ["a(b)c()"], ["a()()", "(a)"]),
        ("root ::= s0\n" + STATES, ["a" * 11 + ".", "a" * 23 + "(" + "a" * 11 + ".)."], ["a" * 12 + "."]),
        (r"root ::= [a-z\-]+", ["a-z"], ["\\", "A"]),
        (r'root ::= "\[" [\]\[] "\]\"\\"', ['[]]"\\'], ["[]]"]),
        ("root ::= [+--]+ [a-]", ["+,--", "+a"], [".a"]),
        ("root ::= [a-z&&|~~]+ [[:alpha:]", ["a&|~:"], ["A:"]),
        (r'root ::= "\U0001F600\u00e9\x41\xe9" [\x00-\x1F] [\U00010000-\UFFFFFFFF]', ["😀éAé\0😀"], ["😀"]),
        ("root ::= . [^/] [z-a]? []", ["\n\n"], ["\n/", "\n\nb"]),
        ('root ::= "a"{2} "b"{ 1, } "c"{0,2} "d"{0} "ef"{2}?', ["aab", "aabbccefef"], ["aabd", "aabef", "aabccc"]),
        (
            'root ::= A a a-b a_b 1 start\nA ::= "A"\na ::= "a"\na-b ::= "-"\na_b ::= "_"\n1 ::= "1"\nstart ::= ""',
            ["Aa-_1"],
            [""],
        ),
        ('\ufeff# one\r\nroot ::= # two\r\n  "#" | # three\r\n  ( "a" # four\r\n "b" )\r\n', ["#", "ab"], ["a"]),
        ('root ::= "a"\nroot ::= "b\nc" | root "!"', ["b\nc!"], ["a"]),
    ],
    ids=short,
)
def test_gbnf(source, good, bad):
    assert [*filter(Judge(Grammar.gbnf(source)).text, good + bad)] == good


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ('start: "a" "b"\n%import common.WS\n%ignore WS', [" a b\n", "ab", "a", " "]),
        ('start: "if" NAME | NAME NAME "!"\nNAME: /[a-z]+/\n%ignore " "', ["ifx", "if x", "ab!", "a b!", "if"]),
        ('start: N ".." N | "a" "b" "d" | "abc"\nN: /\\d+(\\.\\d+)?/', ["1..2", "1.5..2", "abd", "abc", "1.2"]),
        (
            'start: (W "=" W NL)+\nW: /\\w+/\nNL: /\\n/\n%ignore " "\n%ignore /#.*/',
            ["a=b # c\n", "a=# b\n", "a= #\nb\n"],
        ),
        ('start: "(" N ("/" N)* ")"\nN: /\\d/\n%ignore /\\s+/\n%ignore /\\/\\/.*/', ["(1/2 //)\n)", "(1 //)"]),
        ('start: list{"a", ","} list{N, ";"}\nlist{x, sep}: x (sep x)*\nN: "1"', ["a,a1;1", "a;a1", "a1"]),
        ('start: wrap{twice, "a"}\nwrap{f, x}: "(" f{x} ")"\ntwice{x}: x x', ["(aa)", "(a)"]),
        ('?start: x\n!x.2: A -> one\n// note\n\n  | "b" \\\n "c"\nA.-1: "a"\n%extend x: "d"', ["a", "bc", "d", "b"]),
        ('start: INT\n%import common.INT\n%override INT: "x"\n%declare UNUSED', ["x", "1"]),
        (r'start: "\x41\U0001F600\d\\\"" "é"i "0".."9"~2..3', ['A😀\\d\\"É12', 'A😀\\d\\"é1']),
        ('start: S+\nS: /".*?(?<!\\\\)(\\\\\\\\)*?"/', ['"a""b"', '"a\\""', '"a"b"', '"a\\"']),
        ('start: C "x"\nC: "/*" /(.|\\n)*?/ "*/"', ["/* a\n*/x", "/* a */ b */x"]),
        ("start: /{\\d{,2}}/ /b c/ix", ["{1}BC", "{123}bc", "{}b c"]),
        ("start: /a # one\n  b/x", ["ab", "a\nb", "a"]),
        ('start: WS "a"\n%import unicode.WS', ["\xa0a", "a"]),
    ],
    ids=short,
)
def test_lark(source, texts):
    verdicts = [parses(lark.Lark(source), text) for text in texts]
    assert [*map(Judge(Grammar.lark(source)).text, texts)] == verdicts and len(set(verdicts)) == 2


def test_larks_common_terminals():
    library = lark.load_grammar.stdlib_loader(None, "common.lark")[1]
    samples = ["1", "-12", "1.", ".5", "+1.5e-3", "1e5", "e5", "f", "Z", "ab", "_a1", " \t", "\r", "\n", "\r\n\n", "\f"]
    samples += [
        '""',
        '"a\\""',
        '"a\nb"',
        '"a"b"',
        '"\\\\"',
        "# a",
        "// a",
        "-- a",
        "/***/",
        "/* *\n/*/",
        "/**/ */",
        "#\n",
    ]
    for name in re.findall(r"^([A-Z]\w*) ?:", library, re.MULTILINE):
        source = f"start: {name}\n%import common.{name}"
        parser = lark.Lark(source)
        expected = [text for text in samples if parses(parser, text)]
        assert [*filter(Judge(Grammar.lark(source)).text, samples)] == expected != [], name


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (NOTE, ["<note>a < b</note>"], ["<note></note>", "<note>a"]),
        (NOTES, ["<li><li>a</li></li>"], ["<li>a"]),
        ('start: W (" " W)* "s"\nW: /[a-z]{1,500}/', ["ab cats"], ["ab cat"]),
        ('start: "x" %json {"type": "integer"} "y"\n%ignore " "', [" x 1 y ", "x1y"], ["x1 1y"]),
        ('start: /[^{]*/ %json {"type": "object"}', ["a {}"], ["a"]),
        ('start: head "!"\nhead[capture="h", suffix=END]: /.*/\nEND: "."', ["a.!"], ["a.b.!"]),
        ('start: (call | TEXT)\ncall: hd "1"\nhd[lazy]: TEXT "<f"\nTEXT: /.*/', ["a<f1", "a<"], ["a<f2"]),
        ('start: A{2} "b"{,1} my-rule\nA: /[a-z]/ & ~"b"\nmy-rule: "\\ud83d\\ude00\\/"', ["acb😀/"], ["ab😀/"]),
        ('start: "<" Q ">"\nQ: %regex {"substring_chars": "abc"}', ["<bc>"], ["<ac>"]),
        ('start: %lark {\n start: "a" B\n B: "b"\n %ignore " "\n} "c"', ["a bc"], ["ac"]),
        ('%llguidance {"ignore_once": true}\nstart: "a" "b"\n%ignore / {1,2}/', ["a  b"], ["a   b"]),
        ("start: /[[:alpha:]&&[^b]]\\p{Greek}|x|xy/", ["aλ", "xy"], ["bλ"]),
    ],
    ids=short,
)
def test_lark_with_swallowed_closers_and_llguidances_additions(source, good, bad):
    assert [*filter(Judge(Grammar.lark(source)).text, good + bad)] == good


def test_a_branch_that_no_text_completes_is_never_entered():
    for grammar in (Grammar.lark('start: "a" B | "c"\nB: /a+/ & /b+/'), Grammar.gbnf('root ::= "a" [z-a] root | "c"')):
        assert not Judge(grammar).matcher.compute_logit_bias()[ord("a")] and Judge(grammar).text("c")


def test_many_keywords_need_spaces_only_between_words():
    words = ["select", "as", "asc", "in", "inner", "or", "order", "on", "not", "null", "case", "end", "else", "set"]
    rules = " | ".join(f'"{word}" start' for word in words)
    judge = Judge(Grammar.lark(f'start: {rules} | /[a-z]+/ | N ".." N\nN: /\\d+(\\.\\d+)?/\n%ignore " "'))
    assert all(map(judge.text, ["select order not information", "in 1..2", "in1..2"]))


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r'{"n": \d+}', ['{"n": 12}', '{"n": }']),
        (r"\d{,3}", ["", "123", "1234"]),
        (r"\A\d+\Z", ["12", "12\n"]),
        (r"^\d{,5000}$", ["1" * 5000, "1" * 5001]),
        (r"(?=.*\d)(?=.*[A-Z])(?!.*abc).{4,16}", ["aB1x", "aBxx", "B1abc", "B1"]),
        (r"((?!</end>).)*</end>", ["a</e</end>", "</end></end>"]),
        (r"(?a)\w+\b.\N{EM DASH}\101\0", ["aé—A\0", "ab—A\0"]),
        (r"[\w-]+[^[\]]\<\é", ["a-b<é", "a[<é"]),
        ("(?x) a [ ] { \\# # note\n", ["a {#", "a{#"]),
        (r"(?i)[^k]{,1}ß", ["aß", "\u212aß", "Kß"]),
        ("(?x) a/ # one\n b \\\n c # two", ["a/b\nc", "a/\nb\nc"]),
        ("", ["", "a"]),
    ],
    ids=short,
)
def test_pythons_patterns(pattern, texts):
    assert [*map(Judge(Grammar.regex(pattern)).text, texts)] == [bool(re.fullmatch(pattern, text)) for text in texts]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [("[[:digit:]]", "1", "d]"), ("[a-c&&b]", "b", "&"), ("a*+a", "aa", ""), (r"\b\p{Greek}+\b", "λ", "a")],
)
def test_where_rust_reads_a_pattern_its_meaning_wins(pattern, good, bad):
    assert [*filter(Judge(Grammar.regex(pattern)).text, [good, bad])] == [good]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("lark", 'start: "a" x | "b"\nx: "c" x', "rule x never ends"),
        ("lark", 'start: BODY %json {"type": "object"}\nBODY: /.+/', "BODY would swallow the %json.*lazy"),
        ("lark", "start: A\nA: /0(?![1-9])/", "terminal A has a look-around.*outside"),
        ("lark", r"start: /\bif/", "outside the terminal"),
        ("lark", "start: A\n%declare A", "A is only declared"),
        ("lark", "start: A\n%import python.A", "python.A cannot be imported"),
        ("lark", 'start: A\nA: "a" A?', "A contains itself"),
        ("lark", 'start: x{"a"}\nx{p}: p | x{(p p)}', "expands without end"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", 'start: "a"\nx: ("b"', "line 2"),
        ("lark", "start: " + "(" * 5000, "nested too deeply"),
        ("gbnf", 'root ::= "a" | x\nx ::= "b" y\ny ::= x', "rule [xy] never ends"),
        ("gbnf", r"root ::= [\d]", r"line 1, at '\\\\d\]'.*only escapes"),
        ("gbnf", 'root ::= "a"\n  "b"', "line 2.*rule's name"),
        ("gbnf", "root ::= a", "rule a is not defined"),
        ("gbnf", 'start ::= "a"', "no rule named root"),
        ("gbnf", 'root ::= "a"{3,1}', "out of order"),
        ("gbnf", 'root ::= "\\ud800"', "unsatisfiable"),
        ("gbnf", 'root ::= ("a"{2000}){2000}', "limit of 1,000,000"),
        ("gbnf", 'root ::= ("(" root ")" | ""){0,99999}', "can be empty up to 99,999 times"),
        ("gbnf", 'root ::= !<a>* "end"', "both !<a> and text"),
        ("regex", r"(a)\1", "back-reference.*Write out"),
        ("regex", "(?>a|ab)c", "atomic group"),
        ("regex", "(a)?(?(1)b|c)", "conditional"),
        ("regex", "a\\", "does not compile"),
        ("regex", "(?=a)b", "unsatisfiable"),
    ],
    ids=short,
)
def test_refusals_name_the_construct(kind, source, message):
    with pytest.raises(GrammarError, match=message):
        getattr(Grammar, kind)(source)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= item*\nitem ::= [^()]+ | "(" root ")"', "some words " * 30 + "(and more)"),
        ('root ::= [^()] root | "(" root ")" root | ""', "some words " * 30),
        ('root ::= value ("," root)?' + NESTED, "[1]," * 100 + "1"),
    ],
    ids=short,
)
@pytest.mark.filterwarnings("error")
def test_the_parsers_work_does_not_grow_with_the_text(tokenizer, monkeypatch, source, text):
    monkeypatch.setattr(matchers, "_LIMITS", matchers.LLParserLimits(max_items_in_row=60, step_max_items=5000))
    matcher = matchers.new_matcher(vocabulary_of(tokenizer), compiled_of(Grammar.gbnf(source)))
    for token in tokenizer.encode(text):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token), matcher.get_error()


def test_a_warning_says_when_free_text_must_be_parsed_letter_by_letter():
    with pytest.warns(UserWarning, match="one character at a time"):
        Grammar.gbnf('root ::= item{1,20}\nitem ::= [^()]+ | "(" root ")"')


@pytest.mark.parametrize(
    ("grammar", "text"), [(Grammar.gbnf(IDS), "user_id=7"), (Grammar.lark(NOTE), "<note>Call me</note>")], ids=short
)
def test_a_model_can_write_the_answer_and_stop(model, tokenizer, grammar, text):
    wishes = [Prefer(tokenizer.eos_token_id), Script(tokenizer, text)]
    [completion] = generate(model, tokenizer, "Hi", grammar=grammar, logits_processor=wishes)
    assert (completion.content, completion.valid, completion.finish_reason) == (text, True, "stop")


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar.gbnf(IDS), r"[a-z_]+_id=[\d\[\]]+"),
        (Grammar.gbnf('root ::= "(" [a-z_]+ tail ")"\ntail ::= "_id" | "<" root ">"'), r"\(.*_id.*\)"),
        (Grammar.lark(NOTES), "<li>.+</li>"),
        (Grammar.lark('start: "if" NAME "then" (start | "end")\nNAME: /[a-z]+/\n%ignore " "'), " *if.*end *"),
        (Grammar.regex(r"(?=.*\d)(?!.*z)[a-z\d]{,40}!"), r"[a-y\d]*\d[a-y\d]*!"),
    ],
    ids=short,
)
def test_closing_at_the_limit(grammar, pattern):
    tokenizer = small_tokenizer()
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 4, "max_new_tokens": 24, "seed": 0}
    for completion in generate(tiny_model(tokenizer), tokenizer, "Hi", grammar=grammar, close_at_limit=True, **options):
        assert completion.valid and re.fullmatch(pattern, completion.content)


@pytest.mark.parametrize(
    ("opener", "closer"), [("<|python_tag|>", "<|eom_id|>"), ("<tool_response>", "</tool_response>")]
)
def test_gbnf_names_special_and_added_tokens(smol3_model, smol3_tokenizer, opener, closer):
    first, last = smol3_tokenizer.convert_tokens_to_ids([opener, closer])
    grammar = Grammar.gbnf(f'root ::= {opener} (!{closer})* <[{last}]> "."')
    wishes = [Prefer(smol3_tokenizer.eos_token_id, *smol3_tokenizer.encode(" word", add_special_tokens=False))]
    options = {"grammar": grammar, "logits_processor": wishes, "max_new_tokens": 6, "reasoning": None}
    [cut] = generate(smol3_model, smol3_tokenizer, "Hi", **options)
    assert (cut.token_ids[0], cut.finish_reason, cut.valid) == (first, "length", False)
    [closed] = generate(smol3_model, smol3_tokenizer, "Hi", close_at_limit=True, **options)
    assert smol3_tokenizer.decode(closed.token_ids[:-1]) == f"{opener} word word{closer}." and closed.valid


def test_a_wildcard_is_exactly_one_token(model, tokenizer):
    one, two, other = tokenizer.convert_tokens_to_ids(["a", "b", "c"])
    grammar = Grammar.gbnf(f"root ::= !<[{two}]> <[{two}]> | <[{one}]> <[{one}]>")
    matcher = matchers.new_matcher(vocabulary_of(tokenizer), compiled_of(grammar))
    pairs = [(x, y) for x in (one, two, other) for y in (one, two, other)]
    assert [pair for pair in pairs if matcher.validate_tokens(list(pair)) == 2] == [
        (one, one),
        (one, two),
        (other, two),
    ]
    [completion] = generate(model, tokenizer, "Hi", grammar=grammar, logits_processor=[Prefer(two, one)])
    assert (completion.content, completion.valid) == ("ab", True)  # which the tokenizer would spell as one token
    for source, message in [("root ::= <plan>", "<plan>.*in quotes"), ("root ::= <[999999]>", "ids are 0-49151")]:
        with pytest.raises(GrammarError, match=message):
            GrammarLogitsProcessor(tokenizer, Grammar.gbnf(source))
