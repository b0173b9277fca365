"""vLLM's model runner, with a short way for a request that decodes alone.

Such a step takes the GPU less time than vLLM's Python takes to prepare it and to sample from it. But the next one
differs only in its token and its position, and the GPU has both. So a step is recorded once, as one CUDA graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.worker.gpu.model_runner import ExecuteModelState, GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler

from lowbit_vllm import one_launch
from lowbit_vllm.names import LOGGER

logger = init_logger(LOGGER)


def adopt(runner: Any) -> bool:
    """Turn vLLM's runner into ours, if one launch can do all of a step. vLLM made it before it met the plugin."""
    if type(runner) is not GPUModelRunner or envs.VLLM_BATCH_INVARIANT:
        return False
    config = runner.vllm_config
    connectors = config.kv_transfer_config, config.ec_transfer_config, config.aux_output_config.enabled
    has_extras = config.lora_config or config.speculative_config or any(connectors)
    is_alone = config.parallel_config.world_size_across_dp == 1 and not has_extras
    has_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    if not (is_alone and has_graphs and (decoder := one_launch.Decoder.of(runner.model, runner.model_config))):
        return False
    runner.__class__, runner.decoder = OneLaunchRunner, decoder
    return True


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    state: ExecuteModelState  # what `execute_model` leaves for `sample_tokens`
    sampled: Any  # what `sample` returns, or None if the graph ends before the head


class OneLaunchRunner(GPUModelRunner):
    decoder: one_launch.Decoder
    recording_stream: torch.cuda.Stream | None = None  # set once the cache has proved to suit the kernel
    alone: ExecuteModelState | None = None  # the last step, if one request decoded in it
    recording: Recording | None = None  # outlives its request, since the next one takes over its memory

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        used: int = super().capture_model(profile_only=profile_only)
        if not profile_only and self._has_one_cache_by_head():
            zero = torch.zeros(1, dtype=torch.int64, device=self.device)
            self.decoder(zero, zero, zero.int(), zero - 1)  # compiles the kernel, so that no request waits for that
            self.recording_stream = torch.cuda.Stream(self.device)
            logger.info("lowbit: a request that decodes alone takes one launch for a token")
        return used

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        if self.alone and not options.get("dummy_run") and _goes_on(scheduler_output, self.alone.input_batch):
            return self._replay(scheduler_output, self.alone)
        self.alone = None
        output = super().execute_model(scheduler_output, *arguments, **options)
        if self.recording_stream and (state := self.execute_model_state) and not options.get("dummy_run"):
            self.alone = state if state.input_batch.num_tokens == 1 and not state.input_batch.has_prefill else None
        return output

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        recording = self.recording
        if recording and recording.sampled and hidden_states is recording.state.hidden_states and not grammar_output:
            return recording.sampled
        return super().sample(hidden_states, input_batch, grammar_output)

    def shutdown(self) -> None:
        self.__dict__.pop("decoder", None)  # a runner may outlive its engine, and would hold the weights
        self.alone = self.recording = None
        super().shutdown()

    def _has_one_cache_by_head(self) -> bool:
        """VLLM_KV_CACHE_LAYOUT may name another layout, and layers with unlike windows get tables of their own."""
        cache = self.decoder.caches[0]
        return bool(cache.stride(2) == cache.shape[3] and self.block_tables.block_sizes == [cache.shape[2]])

    def _replay(self, scheduled: Any, alone: ExecuteModelState) -> None:
        self.update_requests(scheduled)
        self.block_tables.apply_staged_writes()
        batch, position = alone.input_batch, scheduled.scheduled_cached_reqs.num_computed_tokens[0]
        batch.num_computed_tokens_np[0], batch.seq_lens_cpu_upper_bound.numpy()[0] = position, position + 1
        if self.recording is None or self.recording.state.input_batch is not batch:
            self.recording = self._record(alone)
        self.main_stream.wait_stream(self.output_copy_stream)  # which may still be reading the last token
        self.recording.graph.replay()
        self.execute_model_state = self.recording.state

    def _record(self, alone: ExecuteModelState) -> Recording:
        """Not with `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache."""
        graph, batch = torch.cuda.CUDAGraph(), alone.input_batch
        with torch.cuda.stream(self.recording_stream):
            graph.capture_begin(self.recording.graph.pool() if self.recording else None, "thread_local")
            hidden = self._decode(batch)
            sampled = super().sample(hidden, batch, None) if self._samples_plainly(batch) else None
            graph.capture_end()
        return Recording(graph, alone._replace(hidden_states=hidden, finished_req_ids=set()), sampled)

    def _decode(self, batch: Any) -> Tensor:
        """It also moves the batch's inputs on, since the sampler reads them."""
        index, size = int(batch.idx_mapping_np[0]), self.block_tables.block_sizes[0]
        token = batch.input_ids[:1].copy_(self.req_states.last_sampled_tokens[index])
        position = batch.positions[:1].copy_(self.req_states.num_computed_tokens.gpu[index])
        batch.seq_lens[:1].add_(1)
        table = self.block_tables.block_tables[0].gpu[index]
        return self.decoder(token, position, table, torch.add(position % size, table[position // size], alpha=size))

    def _samples_plainly(self, batch: Any) -> bool:
        """Greedily or at a temperature. Filters, penalties, grammars and custom processors may consult the host."""
        sampler = self.sampler
        if type(sampler) is not Sampler or sampler.return_sampling_mask or sampler.trace_replay_state:
            return False
        if not all(type(processor).__module__.startswith("vllm.") for processor in sampler.logits_processors):
            return False
        return not (sampler.may_mask_logits[batch.idx_mapping_np[0]] or batch.has_structured_output_reqs)


def _goes_on(scheduled: Any, batch: Any) -> bool:
    """Whether the step is the next token of the batch's one request, and nothing else."""
    has_changes = scheduled.scheduled_new_reqs or scheduled.finished_req_ids or scheduled.preempted_req_ids
    if has_changes or scheduled.num_scheduled_tokens != {batch.req_ids[0]: 1}:
        return False
    return bool(scheduled.scheduled_cached_reqs.num_computed_tokens[0] < one_launch.LONGEST)
