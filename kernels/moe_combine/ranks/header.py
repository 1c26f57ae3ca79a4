"""The start of each rank's buffer, as byte offsets of int64 fields."""

MAX_RANKS = 8

# Written once by the host: where each rank's buffer is mapped, and the settings.
PEERS = 0
RANK, WORLD, TIMEOUT_NS, REPORT_ADDRESS = 64, 72, 80, 88
# How many meetings this rank has been through. After a failure it is minus the verdict, for good.
MEETINGS = 96
# Counts the blocks of a kernel that have finished.
TICKETS = 104
# Dispatches stage in two halves by turns, since a slower rank may still read the last. This is the
# latest one's offset from the first half.
HALF = 112
# Written by each rank: 4 * its latest meeting + that one's purpose, or else minus its verdict.
FLAGS = 128
# The first half begins here, with each rank's count of tokens as an int32.
TOKENS = 256

# A meeting's purpose.
DISPATCHING, COMBINING, COMBINED, CLOSING = range(4)
# A verdict has bit r for a rank r that didn't come, and this much higher for one with another purpose.
MISMATCHED = MAX_RANKS
