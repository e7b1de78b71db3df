"""Conversations become text through chat templates.

`messages` reads a record into one standard shape. `dialect` converts that to the shapes that a template takes, and
`templates` runs it. `losses` checks that nothing was left out, and `answers` finds what is trained on, with the help
of `turns` and `anchors`. `rendering` takes a conversation through all of these.
"""
