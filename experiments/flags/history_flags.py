"""The flags that give one history, and the titles of items."""

from absl import flags

from ..outputs import mark_input

HISTORY = flags.DEFINE_list("history", None, "Item IDs, oldest first, such as a,b,c. Quote an ID that has a comma.")
USER = flags.DEFINE_string("user", None, "A user's ID. Their history in the run is used, unless --history is given.")
TITLES = mark_input(flags.DEFINE_string("titles", None, "A file with each item's ID and title."))
