"""The flag of the commands that write files."""

from absl import flags

OVERWRITE = flags.DEFINE_bool(
    "overwrite", False, "Replaces existing files that are not earlier outputs. An input is never replaced."
)
