"""Which documents of chapters/ make the lesson and its evidence page, and in what order."""

from pathlib import Path

FOLDER = Path(__file__).with_name("chapters")
OPENING = "opening"
CHAPTERS = ("skeleton", "cache", "gqa", "rope", "rmsnorm", "swiglu", "qknorm", "gpu", "beyond")  # a course may choose
NOT_A_CHANGE = "cache"  # both models have it
SUMMARY = "summary"  # the last slide
EXTRA_SLIDES = ("qknorm/answer", "beyond/names")  # a lecture has no time for them, but a course may ask for them
# Every course has these. Their text before `::: evidence` ends the lesson, and the rest ends the evidence page.
APPENDICES = (
    "calculator",
    "machine",
    "claims",
    "training",
    "tokenizers",
    "insides",
    "engine",
    "others",
    "runs",
    "glossary",
)
# Their commands draw them, but they teach nothing that `heads`, `norm_dtypes` and `forest` don't.
FIGURES_LEFT_OUT = ("attention_maps", "norm_error", "curves")
