"""The thresholds that several checks share."""

SOME, MOST, NEARLY_ALL = 0.25, 0.5, 0.8
"""Shares: of responses, of a gain in reward, or of a text."""
MIN_CHANGE = 0.1
"""A smaller share isn't worth reading about."""
STAGES = 10
"""A run is read in tenths. The first is its start, and the last two are recent."""
FEW_STEPS = 3
"""With fewer, a level may be one batch's luck."""
FEW_RESPONSES = 8
"""With fewer, what they have in common may be luck: a phrase, or a judge's verdict."""
SAMPLE_SIZE = 64
"""Enough responses to measure a share to about `MIN_CHANGE`."""
SCORED = 96
"""The responses in a sample for a judge, a reader or the reward, whose calls cost."""
LISTED = 5
"""The most of one kind that a report lists, such as attributions."""
SHOWN = 4
"""The responses from each side of a change that are shown, to a person or to a reader."""
EXCERPT = 200
"""The characters of a quotation."""
