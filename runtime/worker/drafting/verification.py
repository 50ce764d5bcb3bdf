"""Runs decodes together with their drafts, and keeps the drafts that the model agrees with."""

from itertools import accumulate

from warmstate.runtime.models.decoder import Decoder
from warmstate.runtime.worker.runner import Runner
from warmstate.runtime.worker.sampling import fail_non_finite, sample
from warmstate.runtime.worker.session import ActiveRow


def verify(model: Decoder, runner: Runner, rows: list[ActiveRow], drafts: list[list[int]]) -> None:
    """Samples each row position by position, as plain decodes would, until a sample differs from its draft.

    A slot gets exactly the tokens before its row's last sample: never a rejected one, nor one past a stop.
    """
    batch_rows = []
    for row, own in zip(rows, drafts, strict=True):
        batch_rows.append(row.batch_row._replace(token_ids=[*row.batch_row.token_ids, *own], num_kept=0))
        row.result.drafts_proposed = len(own)
    hidden, keep = runner.run_tentatively(batch_rows)
    logits = model.logits(hidden)
    starts = list(accumulate((1 + len(own) for own in drafts), initial=0))

    going, depth = list(range(len(rows))), 0
    while going:
        sample(model, logits[[starts[i] + depth for i in going]], [rows[i] for i in going])
        going = [i for i in going if rows[i].result.token_ids[-1:] == drafts[i][depth : depth + 1]]
        going = [i for i in going if not rows[i].session.halted]
        depth += 1

    for row in rows:
        row.result.drafts_accepted = len(row.result.token_ids) - 1
    fail_non_finite(
        hidden[[start + row.result.drafts_accepted for start, row in zip(starts, rows, strict=False)]], rows
    )
    keep([len(row.result.token_ids) for row in rows])
