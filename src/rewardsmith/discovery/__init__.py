"""An open-ended search for what tells two sets of responses apart, and whether a scorer uses it.

`corpus.Corpus` holds pairs, `search.Search` proposes and selects features, and
`confirm.Experiment` tests them on a scorer. Any target that orders responses can make the pairs:
a label, a score or a training step.
"""
