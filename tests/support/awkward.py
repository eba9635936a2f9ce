"""Text that a terminal, a shell or a formatter might interpret, and how it must be displayed."""

MARKUP = "[bold][/][/red]:smile:"
ESCAPES = "\x1b[2J\x1b]0;x\x07\x9b2J\x85\x7f\x08"
REVERSING = "\u202e\u2066\u2028"
FORGED = "error: forged"
LINES = f"\r\n{FORGED}"
FORMATS = "%s%(x)s{0}{x}"
SHELL = "$(x)`x`;*'\"\\"
PATHS = "x/../../y?z#%2F"
HARMLESS = "Zoë東京שם👩\u200d💻"

# Every sample that a definition may hold.
AWKWARD = MARKUP + ESCAPES + REVERSING + LINES + FORMATS + SHELL + PATHS + HARMLESS
SHOWN = (
    MARKUP
    + r"\x1b[2J\x1b]0;x\x07\x9b2J\x85\x7f\x08\u202e\u2066\u2028\r\nerror: forged"
    + FORMATS
    + SHELL
    + PATHS
    + HARMLESS
)
NOT_UTF8 = "\udcff"  # how Python gives the byte 0xff in an argument or a file's name
NUL = "\0"


def assert_inert(text):
    """Asserts that the text has no control characters, and no forged line."""
    lines = text.split("\n")
    assert not [line for line in lines if not line.replace("\u200d", "").isprintable()]
    assert not [line for line in lines if line.startswith(FORGED)]
