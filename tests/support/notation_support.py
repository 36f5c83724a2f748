"""Small random grammars and patterns, and independent judges of them. Each `*_faults` yields what it finds wrong."""

import itertools
import re
import warnings

import lark
from schema_support import Judge

from hf_ext import Grammar, GrammarError

# "é" and "è" begin with the same byte, where a lexer that works on bytes can go wrong.
ALPHABETS = ["abc", "abc", "aéè"]
LEXERS = ("dynamic", "dynamic_complete")  # Lark's default, and the one that tries every split
COUNTS = [(0, None), (0, None), (1, None), (1, None), (0, 1), (2, 2), (1, 3), (2, None)]


def all_texts(alphabet, longest):
    return ["".join(text) for size in range(longest + 1) for text in itertools.product(alphabet, repeat=size)]


def accepted(grammar, alphabet, longest):
    """The texts that the masks allow and let end."""
    found, pending = set(), [("", Judge(grammar).matcher)]
    while pending:
        text, matcher = pending.pop()
        if matcher.is_accepting():
            found.add(text)
        for char in alphabet if len(text) < longest else "":
            probe = matcher.deep_copy()
            if all(probe.compute_logit_bias()[byte] and probe.consume_token(byte) for byte in char.encode()):
                pending.append((text + char, probe))
            assert not probe.is_error() or not text, f"stuck after {text!r}: {probe.get_error()}"
    return found


def expression(rng, leaf, depth):
    """Nested tuples: ("seq" or "alt", parts), ("repeat", body, least, most), or what `leaf` returns."""
    kind = rng.choice(["leaf", "seq", "seq", "alt", "repeat"]) if depth else "leaf"
    if kind == "leaf":
        return leaf()
    if kind == "repeat":
        return kind, expression(rng, leaf, depth - 1), *rng.choice(COUNTS)
    return kind, [expression(rng, leaf, depth - 1) for _ in range(rng.randint(2, 3))]


def spell(node, counts="{{{},{}}}", space=" ", opener="("):
    if node[0] in ("seq", "alt"):
        parts = (spell(part, counts, space, opener) for part in node[1])
        return opener + (space if node[0] == "seq" else f"{space}|{space}").join(parts) + ")"
    if node[0] != "repeat":
        return node[1]
    body, least, most = spell(node[1], counts, space, opener), *node[2:]
    if mark := {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((least, most)):
        return f"{opener}{body}{mark})"
    return f"{opener}{body}{counts.format(least, most)})" if most else f"{opener}{body}{space}{body}+)"


def random_gbnf(rng, alphabet):
    names = ["root", "start", "Item-2"][: rng.randint(1, 3)]

    def leaf():
        letters = "".join(rng.choices(alphabet, k=rng.randint(1, 2)))
        name = rng.choice(names)
        classes = [("texts", f"[{letters}]", set(letters)), ("texts", f"[^{letters}]", set(alphabet) - set(letters))]
        looped = ("repeat", rng.choice(classes), rng.randint(0, 1), None)
        return rng.choice([("texts", f'"{letters}"', {letters}), ("name", name), looped, rng.choice(classes)])

    ending = [("texts", '""', {""}), ("texts", ".", set(alphabet)), ("texts", f'"{alphabet[:2]}"', {alphabet[:2]})]
    return {name: ("alt", [expression(rng, leaf, rng.randint(1, 3)), rng.choice(ending)]) for name in names}


def gbnf_source(rules):
    return "\n".join(f"{name} ::= {spell(body)}" for name, body in rules.items())


def derived(rules, longest):
    """The reference for GBNF: every text of each rule up to a length, by the definition of a context-free grammar."""
    known = {name: set() for name in rules}

    def joined(heads, tails):
        by_size = [[tail for tail in tails if len(tail) <= size] for size in range(longest + 1)]
        return {head + tail for head in heads for tail in by_size[longest - len(head)]}

    def texts(node):
        if node[0] in ("texts", "name"):
            return node[2] if node[0] == "texts" else known[node[1]]
        if node[0] == "alt":
            return set().union(*map(texts, node[1]))
        found, run = set(), {""}
        if node[0] == "seq":
            for part in node[1]:
                run = joined(run, texts(part))
            return run
        body, least, most = texts(node[1]), *node[2:]
        for count in range((most or least + longest) + 1):
            found |= run if count >= least else set()
            run = joined(run, body)
        return found

    while known != (larger := {name: texts(body) for name, body in rules.items()}):
        known = larger
    return known["root"]


def gbnf_faults(rng, longest=5):
    alphabet = rng.choice(ALPHABETS)
    rules = random_gbnf(rng, alphabet)
    source = gbnf_source(rules)
    if wrong := accepted(Grammar.gbnf(source), alphabet, longest) ^ derived(rules, longest):
        yield source, min(wrong, key=len)


def random_lark(rng):
    patterns = ["/a+/", "/[ab]+/", "/b[ac]*/", "/c(ab)?/", "/a.*?c/", "/[^c]+/", "/b{1,2}/", '"a".."b"', '"AB"i']
    terminals = {name: rng.choice(patterns) for name in "XY"}
    if rng.random() < 0.5:
        terminals["Y"] = rng.choice(['X? "c"', '"b" X+', '("a" | "ab") ["c"]', '"c"~1..2'])

    def leaf():
        literal = '"' + "".join(rng.choices("abc", k=rng.randint(1, 2))) + '"'
        return "text", rng.choice([literal, literal, "X", "Y", "item", rng.choice(patterns)])

    lines = [f"start: {spell(expression(rng, leaf, 2), '~{}..{}')}"]
    lines += [f"item: {spell(expression(rng, leaf, 1), '~{}..{}')}\n  | {rng.choice(['X', 'Y Y', ''])}"]
    lines += [f"{name}: {body}" for name, body in terminals.items()]
    return "\n".join([*lines, rng.choice(["", "", '%ignore " "', "%ignore / +/", '%ignore "c"'])])


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    except RuntimeError as error:  # Lark's own fault, when it finds several parses that end in ignored text
        assert "multiple start symbol items" in str(error)
    return True


def lark_verdicts(rng, longest=4):
    """The grammar; the texts that we accept; those that Lark does; and ours that it rejects under any lexer."""
    while True:
        source = random_lark(rng)
        try:
            default, complete = (lark.Lark(source, lexer=lexer, ambiguity="forest") for lexer in LEXERS)
        except lark.GrammarError:  # it refuses a rule whose expansion has the same alternative twice
            continue
        alphabet = "abc " if source.endswith(('" "', "/ +/")) else "abc"
        ours = accepted(Grammar.lark(source), alphabet, longest)
        theirs = {text for text in all_texts(alphabet, longest) if parses(default, text)}
        return source, ours, theirs, {text for text in ours - theirs if not parses(complete, text)}


def lark_faults(rng):
    source, ours, theirs, underivable = lark_verdicts(rng)
    if wrong := (theirs - ours) | underivable:
        yield source, min(wrong, key=len), "rejected" if theirs - ours else "accepted"


def random_pattern(rng):
    atoms = ["a", "b", "a", " ", r"\w", r"\W", ".", "[^a]", r"\s", "{", "b{,2}", "a*?", "(?i:A)", r"\n", "(?s:.)", "é"]
    anchors = ["^", "$", r"\A", r"\Z", r"\b", r"\B", "(?m:^)", "(?m:$)", "(?<=a)", r"(?<!b\w)", r"(?<=\ba)", "(?:a*+)"]

    def leaf():
        if rng.random() < 0.12:
            return "text", f"(?{rng.choice('=!')}{spell(expression(rng, leaf, 1), space='', opener='(?:')})"
        return "text", f"(?:{rng.choice(anchors if rng.random() < 0.25 else atoms)})"

    # The comment is Python's alone, so that Rust's reading, which would win, does not come into it.
    return spell(expression(rng, leaf, 3), space="", opener="(?:") + "(?#)"


def regex_faults(rng, alphabet="ab \n{é", longest=3):
    pattern = random_pattern(rng)
    with warnings.catch_warnings(action="ignore"):
        theirs = set(filter(re.compile(pattern).fullmatch, all_texts(alphabet, longest)))
    try:
        ours = accepted(Grammar.regex(pattern), alphabet, longest)
    except GrammarError as error:
        if "unsatisfiable" not in str(error):
            raise
        ours = set()
    if ours != theirs:
        yield pattern, min(ours ^ theirs, key=len)
