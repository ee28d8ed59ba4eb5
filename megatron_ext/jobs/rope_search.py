"""LongRoPE's search on the ranks: the model is loaded once, and scored under each candidate's RoPE.

`SearchNode` sends the job before a stage with `rope.type: longrope` and no `long_factor` trains. A candidate is one
divisor for each rotary frequency, in hundredths. The search itself is in `longrope`.
"""

from data_prep.loader.batch import IGNORE_INDEX
from megatron_ext.config.sizes import FULL_ATTENTION
from megatron_ext.job_specs import SearchJob, SearchResult
from megatron_ext.jobs.longrope import Factors, evolve, from_hundredths, max_candidates, to_hundredths
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import PackedGPTModel
from megatron_ext.model.parallel import model_parallel
from megatron_ext.model.scoring import score_sequences
from megatron_ext.model.sharding import load_weights
from megatron_ext.ops.rope import yarn_ramp
from midtrain_common.processes import Reporter
from midtrain_common.spares import read_json_or_spare, write_json_with_spare


def search(job: SearchJob, reporter: Reporter) -> SearchResult:
    """Runs a `SearchJob` on this rank. It starts from YaRN's factors and from linear interpolation's."""
    architecture = job.parent.architecture
    seq_len = len(job.sequences[0].tokens)
    rope = architecture.with_rope(job.rope, seq_len).ropes[FULL_ATTENTION]
    # YaRN's frequency is f * (1 - ramp) + f / factor * ramp. These are the divisors of f that give the same.
    yarn_factors = (1 / (1 - yarn_ramp(rope, architecture.head_dim) * (1 - 1 / rope["factor"]))).tolist()
    linear_factors = [rope["factor"]] * len(yarn_factors)
    num_labels = sum(int((sequence.labels != IGNORE_INDEX).sum()) for sequence in job.sequences)
    with model_parallel(job.runtime) as parallel:
        model = PackedGPTModel(architecture, job.runtime, parallel)
        model = load_weights(model, open_verified(job.parent, parallel)).eval()
        cached_losses = read_json_or_spare(job.loss_cache)["losses"] if job.loss_cache.is_file() else {}
        # All ranks go by rank 0's cache, so that they score the same candidates.
        losses: dict[str, float] = parallel.all_gather_object(cached_losses)[0]

        def mean_loss(factors: Factors) -> float:
            key = ",".join(map(str, factors))
            if key not in losses:
                candidate = job.rope.model_copy(update={"long_factor": from_hundredths(factors)})
                # The model takes its RoPE from this at each forward pass.
                model.architecture = architecture.with_rope(candidate, seq_len)
                scores = score_sequences(model, job.sequences)
                loss_sum = sum(cross_entropy.sum(dtype="float64") for cross_entropy, *_ in scores)
                losses[key] = float(loss_sum) / num_labels
                if parallel.rank == 0:
                    write_json_with_spare(job.loss_cache, {"losses": losses})
                detail = f"best loss {min(losses.values()):.4f}"
                reporter.progress(len(losses), max_candidates(job.rope.search), detail)
            return losses[key]

        best = evolve([yarn_factors, linear_factors], rope["factor"], job.rope.search, mean_loss)
        yarn_loss = mean_loss(to_hundredths(yarn_factors))
        return {"long_factor": from_hundredths(best), "loss": mean_loss(best), "yarn_loss": yarn_loss}
