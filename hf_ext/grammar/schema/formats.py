"""The string formats that JSON Schema defines. Any other name is an annotation."""

import string
from collections.abc import Callable

from hf_ext.grammar.schema.patterns import read_pattern

_HEX = "[0-9A-Fa-f]"
_GROUP_DEPTH = 4

# RFC 3339, less year 0 and leap seconds, which Python's datetime cannot hold.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?"
ZONE = f"(?:[Zz]|[+-]{_CLOCK})"
_TIME = LOCAL_TIME + ZONE
_PERIOD = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_PERIOD})?|{_PERIOD}|\d+W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_DOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_ESCAPED = f"%{_HEX}{{2}}"
_WIDE = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}\u{30000}-\u{3fffd}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_VARIABLE = rf"(?:\w|{_ESCAPED})+(?:\.(?:\w|{_ESCAPED})+)*(?::[1-9]\d{{0,3}}|\*)?"


def _ipv6() -> str:
    """RFC 3986's nine forms: none shortened, then by how many groups follow the `::`."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    forms = [f"(?:{group}:){{6}}{last_two}"]
    for after in range(8):
        head = f"(?:(?:{group}:){{0,{6 - after}}}{group})?" if after < 7 else ""
        forms.append(f"{head}::" + (f"(?:{group}:){{{after - 2}}}{last_two}" if after > 1 else group * after))
    return f"(?:{'|'.join(forms)})"


def _uri(*, relative: bool, wide: str = "") -> str:
    def char(more: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={more}{wide}-]|{_ESCAPED})"

    host = rf"(?:\[(?:{_ipv6()}|v{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]|{char('')}*)"
    path = f"(?:/{char(':@/')}*)?"
    authority = rf"//(?:{char(':')}*@)?{host}(?::\d*)?{path}"
    rooted = f"/(?:{char(':@')}+{path})?"
    body = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{authority}|{rooted}|{char(':@')}+{path})?"
    if relative:
        body = f"(?:{body}|{authority}|{rooted}|{char('@')}+{path})?"
    return rf"{body}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


_BODIES = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")@(?:{_DOMAIN}|\[(?:{_IPV4}|IPv6:{_ipv6()})\])',
    "hostname": f"(?=.{{1,253}}$){_DOMAIN}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(relative=False),
    "uri-reference": _uri(relative=True),
    "iri": _uri(relative=False, wide=_WIDE),
    "iri-reference": _uri(relative=True, wide=_WIDE),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~{_WIDE}]|{_ESCAPED}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
}
PATTERNS = {name: f"^{body}$" for name, body in _BODIES.items()}


def _idn_hostname(text: str) -> bool:
    return has_format(text.encode("idna").decode(), "hostname")


def _idn_email(text: str) -> bool:
    local, _, domain = text.rpartition("@")
    local = "".join(char if char.isascii() else "a" for char in local)
    return has_format(f"{local}@{domain.encode('idna').decode()}", "email")


def _is_regex(text: str) -> bool:
    read_pattern(text)  # which raises `ValueError` if it is none
    return True


def _expression(depth: int) -> str:
    """The regular expressions that ECMA-262 and Python both read, with groups nested at most so deep."""
    escape = r"\\(?:[dDsSwWfnrtv]|[!-/:-@\[-`{-~]|x[0-9A-Fa-f]{2}|u[0-9A-Ca-cEeFf][0-9A-Fa-f]{3})"
    runs = ("0123456789", string.ascii_uppercase, string.ascii_lowercase)
    span = "|".join(
        ["[ -,./]-[0-9A-Za-z~]", *(f"{char}-[{char}-{run[-1]}]" for run in runs for char in run), "[A-Z]-[a-z]"]
    )
    members = rf"(?:[^\x00-\x1f\\\]-]|{escape}|{span})"
    first = rf"(?:[^\x00-\x1f\\\]^-]|{escape}|{span})"
    classes = rf"\[(?:\^?(?:-|-?{first}{members}*-?)|\^\^{members}*)\]"
    ordered = "|".join(
        rf"{low},[{low}-9]|{low}\d,[{low + 1}-9]\d" if 0 < low < 9 else f"{low},[{low}-9]" for low in range(10)
    )
    counts = rf"\{{(?:\d{{1,2}},?|[1-9]\d\d,?|{ordered}|\d,[1-9]\d{{1,3}}|\d\d,[1-9]\d{{2,3}})\}}"
    group = rf"|\((?:\?:)?{_expression(depth - 1)}\)" if depth else ""
    ahead = rf"|\(\?[=!]{_expression(0)}\)" if depth else ""
    atom = rf"(?:[^\x00-\x1f\\^$|?*+()\[{{]|{escape}|{classes}{group})"
    return rf"(?:{atom}(?:(?:[*+?]|{counts})\??)?|[|^$]|\\[bB]{ahead})*"


# Left-to-right letters that IDNA keeps as they are: Latin, Greek, Cyrillic, Devanagari, kana, Han and Hangul.
_LETTER = r"[a-z0-9\u00e0-\u00f6\u00f8-\u00ff\u03ac-\u03c1\u03c3-\u03ce\u0430-\u045f"
_LETTER += r"\u0905-\u0939\u093e-\u094c\u3041-\u3094\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
_WIDE_LABEL = rf"{_LETTER}{{1,12}}|{_LETTER}{{1,6}}-{_LETTER}{{1,6}}"  # short enough once it is in Punycode
_WIDE_DOMAIN = rf"(?:(?:{_WIDE_LABEL})\.){{0,3}}(?:{_WIDE_LABEL})"
_WIDE_ATOM = rf"(?:{_ATOM[:-1]}|[{_WIDE}])+"

# No regular expression describes these three. The grammar writes a large part of each, and `CHECKS` knows the whole.
WRITTEN = PATTERNS | {
    "idn-hostname": f"{PATTERNS['hostname']}|^{_WIDE_DOMAIN}$",
    "idn-email": rf"{PATTERNS['email']}|^{_WIDE_ATOM}(?:\.{_WIDE_ATOM})*@(?:{_DOMAIN}|{_WIDE_DOMAIN})$",
    "regex": f"^{_expression(_GROUP_DEPTH)}$",
}
CHECKS: dict[str, Callable[[str], bool]] = {
    "idn-hostname": _idn_hostname,
    "idn-email": _idn_email,
    "regex": _is_regex,
}


def has_format(text: str, name: str) -> bool:
    if name in PATTERNS:
        return read_pattern(PATTERNS[name]).matches(text)
    try:
        return CHECKS[name](text)
    except ValueError:
        return False
