"""Text that some reader would take for more than text, and what a screen must show of it."""

MARKUP = "[bold][/][/red]:smile:"
ESCAPES = "\x1b[2J\x1b]0;x\x07\x9b2J\x85\x7f\x08"
REVERSING = "\u202e\u2066\u2028"
FORGED = "error: forged"
LINES = f"\r\n{FORGED}"
FORMATS = "%s%(x)s{0}{x}"
SHELL = "$(x)`x`;*'\"\\"
PATHS = "x/../../y?z#%2F"
HARMLESS = "Zoë東京שם👩\u200d💻"

# All that a definition may hold.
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
    """Nothing in it would be obeyed, and no line of it is the forged one."""
    lines = text.split("\n")
    assert not [line for line in lines if not line.replace("\u200d", "").isprintable()]
    assert not [line for line in lines if line.startswith(FORGED)]
