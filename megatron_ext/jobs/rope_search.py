"""LongRoPE's search on the ranks: one model, scored under each candidate's rotations."""

from data_prep.loader.batch import IGNORE_INDEX
from megatron_ext.config.rope_config import FULL
from megatron_ext.job_specs import Reporter, SearchJob
from megatron_ext.jobs.longrope import Factors, evolve
from megatron_ext.jobs.scoring import score_rows
from megatron_ext.model.checksums import open_verified
from megatron_ext.model.gpt import Model
from megatron_ext.model.parallel import model_parallel
from megatron_ext.model.sharding import load_weights
from megatron_ext.ops.rope import yarn_share
from midtrain_common.files import Json, read_json, write_json


def search(job: SearchJob, link: Reporter) -> Json:
    parent, length, settings = job.parent.architecture, len(job.rows[0].tokens), job.rope.search
    rope = parent.with_rope(job.rope, length).ropes[FULL]
    yarn = (1 / (1 - yarn_share(rope, parent.head_dim) * (1 - 1 / rope["factor"]))).tolist()
    counted = sum(int((row.labels != IGNORE_INDEX).sum()) for row in job.rows)
    with model_parallel(job.execution) as world:
        model = load_weights(Model(parent, job.execution, world), open_verified(job.parent, world)).eval()
        known = world.gather(read_json(job.memory)["losses"] if job.memory.is_file() else {})[0]

        def loss(factors: Factors) -> float:
            if (key := ",".join(map(str, factors))) not in known:
                candidate = job.rope.model_copy(update={"long_factor": [value / 100 for value in factors]})
                model.architecture = parent.with_rope(candidate, length)
                known[key] = (
                    float(sum(scores[0].sum(dtype="float64") for scores in score_rows(model, job.rows))) / counted
                )
                if world.rank == 0:
                    write_json(job.memory, {"losses": known})
                most = settings.population + settings.generations * (settings.population // 4 * 2)
                link.progress(len(known), most, f"best loss {min(known.values()):.4f}")
            return known[key]

        best = evolve([yarn, [rope["factor"]] * len(yarn)], rope["factor"], settings, loss)
        start = loss(tuple(round(100 * value) for value in yarn))
        return {"long_factor": [value / 100 for value in best], "loss": loss(best), "yarn_loss": start}
