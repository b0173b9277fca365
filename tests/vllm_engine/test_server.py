from vllm_engine.harness import PROMPTS, assert_agrees, environment, with_decoded_weights
from vllm_engine.server import complete, serving

FLAGS = ["--dtype=float32", "--enforce-eager", "--distributed-executor-backend=uni"]


def test_a_request(models, tmp_path):
    folder = models.compressed("llama", "sparse-fp8-channel-token")
    with serving(folder, FLAGS, environment(tmp_path)) as url:
        assert_agrees(complete(url, PROMPTS[0]), with_decoded_weights(folder))
