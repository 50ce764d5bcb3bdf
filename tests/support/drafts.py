"""Takes the choice of drafts away from the clock, so that tests decide it."""


def force_drafts(llm, choose=lambda most: most):
    """Gives each row `choose(most)` drafts, where `most` is what it was offered and the step has room for."""
    worker = llm._engine.worker

    def plan(offers):
        room, counts = worker._runner.max_verified_tokens - len(offers), []
        for offer in offers:
            counts.append(choose(min(len(offer.chances), room)))
            room -= counts[-1]
        return counts

    worker.drafter.planner.plan = plan
    return llm
