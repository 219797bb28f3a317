"""The values of a schema's `format` that are enforced, as regexes."""

_DATE = (
    r"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[-+]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_SPAN = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX_WORD = r"[-a-zA-Z0-9!#$%&'*+/=?^_`{|}~]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEXTET = "[0-9a-fA-F]{1,4}"


def _ipv6() -> str:
    """Eight groups; or fewer, around `::`. The last two can be an IPv4 address."""
    forms = [f"({_HEXTET}:){{7}}{_HEXTET}", f"({_HEXTET}:){{6}}{_IPV4}"]
    for num_before in range(8):
        before = ":".join([_HEXTET] * num_before)
        afters = [""]
        if num_before < 7:
            afters.append(f"({_HEXTET}:){{0,{6 - num_before}}}{_HEXTET}")
        if num_before < 6:
            afters.append(f"({_HEXTET}:){{0,{5 - num_before}}}{_IPV4}")
        forms.append(f"{before}::({'|'.join(afters)})")
    return "|".join(forms)


STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|\d+W)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": r"[a-zA-Z][-+.a-zA-Z0-9]*:([-a-zA-Z0-9_.~:/?#\[\]@!$&'()*+,;=]|%[0-9a-fA-F]{2})*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
