"""What an engine is doing, and what it has done since it was loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    free_pages: int
    held_pages: int  # by sequences that have not ended
    cached_pages: int  # kept only for later prompts, and given up when a sequence needs them
    running: int  # sequences
    waiting: int  # for their first step, or for pages or a slot of recurrent state
    steps: int
    computed_tokens: int  # of prompts and answers, without drafted ones that were wrong
    cached_tokens: int  # of prompts, that did not have to be computed
    generated_tokens: int
    preemptions: int  # times that a sequence had to give up its pages
    drafted_tokens: int  # guesses that steps checked
    accepted_tokens: int  # of those, the right ones, each of which saved its sequence a step
