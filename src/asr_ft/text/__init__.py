"""Model-independent text processing: hotword terms for contextual biasing, sound tags and repetition loops."""
