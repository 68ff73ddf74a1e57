"""The timeline model, which reads a stretch of events once and scores every example in it.

Shapes here add W windows, P slots of events in a window, Q candidates in a window, and A for the
action's width. X stands for P or Q.
"""
