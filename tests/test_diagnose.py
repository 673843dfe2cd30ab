"""Launch lines and start-up logs as people paste them. The logs are made up, in the forms that the engines print."""

import json
import pickle
import random
import shlex

import pytest

import kvmath as km
from kvmath.cli.main import main

LLAMA = "meta-llama/Llama-3.1-8B"
HEAD = f"""\
\x1b[1;36m(APIServer pid=1)\x1b[0;0m INFO 04-03 15:05:37 [utils.py:233] non-default args: {{'model_tag': '{LLAMA}', \
'port': 9000, 'served_model_name': ['a; b'], 'attention_config': AttentionConfig(backend=<Backend.FA: 'x, y'>)}}
(EngineCore pid=2) INFO 04-03 15:05:56 [core.py:105] Initializing a V1 LLM engine (v0.19.0) with config: \
model='{LLAMA}', speculative_config=None, dtype=torch.bfloat16, max_seq_len=131072, tensor_parallel_size=1
"""
WEIGHTS = "(EngineCore pid=2) INFO [gpu_model_runner.py:4820] Model loading took 14.99 GiB memory and 9.5 seconds\n"
REFUSED = f"""{HEAD}{WEIGHTS}\
(EngineCore pid=2) INFO [gpu_worker.py:436] Available KV cache memory: 3.00 GiB
(EngineCore pid=2) ValueError: To serve at least one request with the models's max seq len (131072), (16.0 GiB KV \
cache is needed, which is larger than the available KV cache memory (3.0 GiB).
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""
SIZED = f"{HEAD}{WEIGHTS}Available KV cache memory: 50.00 GiB\nGPU KV cache size: 409,600 tokens\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 72.00 MiB.\n"
SGLANG = """\
[2026-02-27 17:10:01] server_args=ServerArgs(model_path='Qwen/Qwen3-32B', context_length=None, port=30000, \
mem_fraction_static={fraction}, chunked_prefill_size=8192, tp_size=1, dp_size=1, enable_dp_attention=False)
[2026-02-27 17:10:05] Load weight begin. avail mem=78.50 GB
[2026-02-27 17:10:27] Load weight end. type=Qwen3ForCausalLM, avail mem=17.30 GB, mem usage=61.20 GB.
"""


def gib(size):
    return size.to("GiB").magnitude


def value_of(command, flag):
    words = shlex.split(command)
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve Qwen/Qwen3-32B -tp 2 --max-model-len 8K --kv-cache-dtype fp8",
        "$ A=1 vllm serve --trust-remote-code qwen3-32b --tensor_parallel=2 --max-model-len=8192 --kv-cache-dtype fp8",
        "# vllm serve --port 80 Qwen/Qwen3-32B -tp 4 -tp 2 --max-model-len 8192 --kv-cache-dtype fp8 > log 2>&1 &",
        "python -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-32B `\n -tp 2 `\n --max-model-len 8192 ^\n"
        " --kv-cache-dtype fp8",
        "docker run --name vllm --gpus all -v vllm:x \\\r\n  vllm/vllm-openai \\ \n --model Qwen/Qwen3-32B \\\n"
        "# --max-model-len 1 \\\n --api-key <your key> -tp 2\n"
        " --max-model-len 8192 --kv-cache-dtype fp8 | tee log",
        "It won't start:\n```\nvllm serve \u201cQwen/Qwen3-32B\u201d\xa0-tp 2 "
        "\u2013max-model-len 8192 --kv-cache-dtype fp8\n```",
        '#!/bin/sh\n# vllm serve old\nM=Qwen/Qwen3-32B\nexport TP=${TP:-2}\ncd /x && nohup vllm serve "$M" -tp $TP \\\n'
        "  --max-model-len ${LEN:-8192} --kv-cache-dtype fp8 --port $PORT",
        "I run `vllm serve Qwen/Qwen3-32B -tp 2 --kv-cache-dtype fp8 --max-model-len 8192` and it won't start",
        "docker run x bash -c 'vllm serve Qwen/Qwen3-32B -tp 2 --max-model-len 8192 --kv-cache-dtype fp8'",
        "spec:\n  containers:\n  - image: vllm/vllm-openai\n    args:\n    - --model\n"
        "    - Qwen/Qwen3-32B\n    - -tp=2\n"
        "    - --max-model-len\n    - '8192'\n    - --kv-cache-dtype=fp8\n  - image: redis\n    args: [--port, '1']",
        'command: ["/bin/sh", "-c"]\nargs:\n- |\n  vllm serve Qwen/Qwen3-32B -tp 2 \\\n'
        "    --max-model-len 8192 --kv-cache-dtype fp8",
        "services:\n  llm:\n    image: vllm/vllm-openai\n    command: >\n      --model Qwen/Qwen3-32B -tp 2\n"
        "      --max-model-len 8192 --kv-cache-dtype fp8",
        'FROM vllm/vllm-openai\nCMD ["vllm", "serve", "Qwen/Qwen3-32B", "-tp", "2",\\\n "--max-model-len", "8192", '
        '"--kv-cache-dtype", "fp8"]',
        "vllm serve /root/hub/models--Qwen--Qwen3-32B/snapshots/1a -tp 2 --max-model-len 8192 --kv-cache-dtype fp8",
        "vllm serve D:\\models\\Qwen3-32B -tp 2 --max-model-len 8192 --kv-cache-dtype fp8",
    ],
)
def test_a_line_in_any_wrapping(text):
    found = km.diagnose(text, hardware="h100")
    assert (found.deployment.tp, found.deployment.kv_dtype, found.verdict) == (2, "fp8", "yes")
    assert found.deployment.model.parameters == 32_762_123_264
    assert found.startup.to_rows()[0]["max_model_len"] == 8192


def test_flags_that_bear_on_sizes():
    line = (
        "docker run vllm/vllm-openai:v0.24.1 deepseek-ai/DeepSeek-V3 -dp 8 -ep --max-model-len 32k --cpu-offload-gb 4 "
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2 --kv-cache-memory 2G "
        "--quantization awq --block-size 1 --tensor-paralel-size 2 --no-enable-prefix-caching"
    )
    found = km.diagnose(line, hardware="h200")
    d, settings = found.deployment, found.startup.to_rows()[0]
    assert (found.engine, d.dp, d.ep, d.draft_tokens, d.weight_dtype) == ("vllm 0.24", 8, True, 2, "auto")
    assert (gib(d.kv_cache_memory), gib(d.weight_offload), d.gpu_memory_utilization) == (2, 4, 0.92)
    assert (settings["max_model_len"], settings["prefix_caching"]) == (32_000, False)
    assert "not modelled: --block-size, --tensor-paralel-size." in found.notes[0]
    assert "is it --tensor-parallel-size?" in found.notes[1]


@pytest.mark.parametrize(
    ("line", "gpu", "cause", "mended"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 vllm serve {} -tp 4", "h100", "is shown 2", "vllm serve {} -tp 4"),
        (
            "docker run --gpus '\"device=0\"' vllm/vllm-openai {} -tp 2",
            "h100",
            "is shown 1",
            "docker run --gpus all vllm/vllm-openai {} -tp 2",
        ),
        ("vllm serve {} -tp 4 --dtype bfloat16", "t4", "no bfloat16", "vllm serve {} -tp 4 --dtype float16"),
        ("vllm serve {} -q awq", "h100", "quantised already", "vllm serve YOUR_INT4_CHECKPOINT_OF_{}"),
        (
            "vllm serve {} --no-enable-chunked-prefill --max-num-batched-tokens 2048",
            "h100",
            "chunked prefill",
            "vllm serve {} --max-num-batched-tokens 2048",
        ),
        ("vllm serve {} -tp 2 --nnodes 3", "h100", "--nnodes 3", "vllm serve {} --tensor-parallel-size 2"),
        (
            "vllm serve --async-scheduling {} --dtype float32",
            "a100-40gb",
            "30.5 GiB",
            None,
        ),  # 8.19B parameters of 4 bytes
        ("sglang serve --model-path {} --dtype float32", "rtx-5090", "30.5 GiB", None),
    ],
)
def test_flags_that_stop_a_server_whose_checkpoint_would_fit(line, gpu, cause, mended):
    found = km.diagnose(line.format("Qwen/Qwen3-8B"), hardware=gpu)
    assert found.verdict == "no"
    assert cause in found.cause
    assert not mended or found.fixes[0].command == mended.format("Qwen/Qwen3-8B")
    assert all(km.diagnose(fix.command, hardware=gpu).verdict == fix.verdict for fix in found.fixes)
    assert len({found, pickle.loads(pickle.dumps(found))}) == 1


def test_auto_is_the_longest_context_that_fits():
    line = f"vllm serve {LLAMA} --kv-cache-memory-bytes 2G --max-model-len auto"
    found = km.diagnose(line, hardware="h100")
    assert found.verdict == "yes"
    assert found.startup.to_rows()[0]["max_model_len"] == pytest.approx(16_384, abs=64)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--tp 8 --dp 4 --enable-dp-attention --ep 8", (2, 4, 1, True, "sglang 0.5")),
        ("--tp-size 8 --attn-dp-size 8 --moe-a2a-backend deepep", (1, 8, 1, True, "sglang 1.0")),
        ("--tensor-parallel-size 4 --dp 2", (4, 2, 2, False, "sglang 1.0")),
    ],
)
def test_sglangs_layouts(flags, layout):
    found = km.diagnose(f"sglang serve --model Qwen/Qwen3-30B-A3B {flags}", hardware="h100")
    d = found.deployment
    assert (d.tp, d.dp, d.replicas, d.ep, found.engine) == layout
    assert d.gpus == 8


@pytest.mark.parametrize("prefix", ["", "llm-1  | ", "2026-04-03T15:05:37.123Z stdout F "])
def test_a_logged_pool_sets_the_fix(prefix):
    found = km.diagnose("".join(prefix + line for line in REFUSED.splitlines(True)), hardware="rtx-4090")
    assert (found.engine, found.verdict, gib(found.logged["weights"])) == ("vllm 0.19", "no", pytest.approx(14.99))
    assert gib(found.logged["available_kv"]) == gib(found.startup.available_kv) == 3 < gib(found.predicted.available_kv)
    # 3 GiB at 128 KiB a token is 24,576 tokens, less the block that vLLM holds back.
    assert found.fixes[0].command == f"vllm serve {LLAMA} --port 9000 --served-model-name 'a; b' --max-model-len 23552"


def test_dockers_json_log_and_a_crash_loop():
    lines = [json.dumps({"log": line, "stream": "stdout"}) for line in (SIZED + OOM + REFUSED).splitlines(True)]
    found = km.diagnose("\n".join(lines), hardware="rtx-4090")
    assert gib(found.logged["available_kv"]) == 3
    assert "tokens_per_rank" not in found.logged
    assert any("2 launches" in note for note in found.notes)


def test_a_server_that_started_is_trusted_over_our_estimate():
    found = km.diagnose(f"{SIZED}INFO: Application startup complete.\nValueError: bad prompt\n", hardware="rtx-4090")
    assert (found.verdict, found.fixes, found.predicted.verdict) == ("yes", (), "no")
    assert found.logged["tokens_per_rank"] == found.startup.tokens_per_rank == 409_600


@pytest.mark.parametrize(
    ("log", "cause", "flag", "value"),
    [
        (
            HEAD + "ValueError: Free memory on device cuda:0 (40.0/79.18 GiB) on startup is less than desired GPU "
            "memory utilization (0.9, 71.26 GiB).",
            "was free",
            "--gpu-memory-utilization",
            "0.5",
        ),
        (SIZED + OOM, "after the KV cache", "--gpu-memory-utilization", "0.85"),
        (f"{SIZED}Application startup complete.\n{OOM}", "as it served", "--gpu-memory-utilization", "0.85"),
        (f"{OOM}vllm serve {LLAMA} --gpu-memory-utilization 0.95", "in a request", "--gpu-memory-utilization", "0.9"),
        (f"{HEAD}INFO: Application startup complete.\n{OOM}", "as the weights", "--quantization", "fp8"),
        (HEAD + WEIGHTS + OOM, "after the weights", "--max-num-batched-tokens", "2048"),
        (HEAD + OOM, "as the weights", "--quantization", "fp8"),
        (SIZED + "max_num_seqs (1024) exceeds available Mamba cache blocks (316).", "316", "--max-num-seqs", "316"),
    ],
)
def test_each_kind_of_stop_gets_its_own_fix(log, cause, flag, value):
    found = km.diagnose(log, hardware="h100")
    assert found.verdict == "no"
    assert cause in found.cause
    assert value_of(found.fixes[0].command, flag) == value


def test_a_gpu_that_is_mostly_taken_must_be_freed():
    busy = "ValueError: Free memory on device (10.2/79.2 GiB) on startup is less than desired GPU memory utilization"
    fixes = km.diagnose(HEAD + busy, hardware="h100").fixes
    assert "other processes" in fixes[0].change
    assert not any("parallel" in fix.command for fix in fixes)


@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}, 131072),
        ({"max_position_embeddings": 65536, "rope_theta": 1}, 65536),
    ],
)
def test_an_override_lifts_the_context_limit_only_so_far(override, limit):
    line = f"vllm serve Qwen/Qwen3-8B --hf-overrides '{json.dumps(override)}' --max-model-len "
    assert km.diagnose(f"{line}{limit}", hardware="h200").verdict == "yes"
    assert km.diagnose(f"{line}200000", hardware="h200").fixes[0].command == f"{line}{limit}"


def test_an_error_that_is_not_about_sizes_gets_no_fix():
    found = km.diagnose(HEAD + "OSError: You are trying to access a gated repo.\n", hardware="h100")
    assert (found.verdict, found.fixes) == ("no", ())
    assert "OSError: You are trying" in found.cause


def test_sglangs_budget_follows_from_its_free_memory():
    log = (
        SGLANG.format(fraction=0.75) + "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    )
    found = km.diagnose(log, hardware="h100")
    assert (found.engine, found.verdict) == ("sglang 0.5", "no")
    assert gib(found.logged["available_kv"]) == pytest.approx(17.3 - 78.5 * 0.25)
    assert float(value_of(found.fixes[0].command, "--mem-fraction-static")) > 61.2 / 78.5
    served = km.diagnose(SGLANG.format(fraction=0.9) + "max_total_num_tokens=38707, ", hardware="h100")
    assert served.verdict == "yes"
    assert served.startup.tokens_per_rank == pytest.approx(38_707, abs=1)


@pytest.mark.parametrize(
    ("line", "gpu"),
    [
        ("CUDA_VISIBLE_DEVICES=0 vllm serve Qwen/Qwen3-32B --max-model-len 16K", "rtx-5090"),
        ("vllm serve meta-llama/Llama-3.1-70B -tp 3", "h100"),
        (f"vllm serve {LLAMA} --max-model-len 1M", "h100"),
        ("vllm serve zai-org/GLM-5.3 -tp 8 -ep --kv-cache-dtype fp8", "h200"),
        ("python3 -m sglang.launch_server --model deepseek-v3 --tp 8 --dp 8 --enable-dp-attention", "h100"),
        ("sglang serve --model-path Qwen/Qwen3-8B --context-length 40000", "rtx-4090"),
    ],
)
def test_every_fix_is_a_whole_line_that_works(line, gpu):
    found = km.diagnose(f"{line} --port $PORT --served-model-name 'a $(b)'", hardware=gpu)
    assert found.verdict == "no"
    assert found.cause
    assert found.fixes
    again = [km.diagnose(fix.command, hardware=gpu) for fix in found.fixes]
    assert [each.verdict for each in again] == [fix.verdict for fix in found.fixes]
    assert (gpus := [each.deployment.gpus for each in again]) == sorted(gpus)
    assert all("--port $PORT --served-model-name 'a $(b)'" in fix.command for fix in found.fixes)
    assert "CUDA_VISIBLE_DEVICES" not in found.fixes[-1].command


def test_a_logged_dp_attention_server_is_rebuilt_whole():
    log = (
        "server_args=ServerArgs(model_path='deepseek-ai/DeepSeek-V3', mem_fraction_static=0.5, tp_size=8, dp_size=8, "
        "enable_dp_attention=True, chunked_prefill_size=1024, trust_remote_code=True, random_seed=7)\nNot enough memory"
    )
    found = km.diagnose(log, hardware="h200")
    assert (found.deployment.tp, found.deployment.dp, found.deployment.gpus) == (1, 8, 8)
    assert "--chunked-prefill-size 8192 --tp-size 8 --dp-size 8 --enable-dp-attention --trust" in found.fixes[0].command


def test_an_sglang_1_log_is_rebuilt_without_the_removed_flag():
    arguments = {"model_path": "deepseek-v3", "tp_size": 8, "attn_dp_size": 8, "enable_dp_attention": True}
    found = km.diagnose(f"server_args={arguments}\nNot enough memory", hardware="h200")
    assert (found.engine, found.deployment.dp) == ("sglang 1.0", 8)
    assert "--enable-dp-attention" not in found.fixes[0].command


def test_a_log_of_a_smaller_checkpoint_is_still_trusted():
    found = km.diagnose(REFUSED.replace("14.99", "5.3").replace("3.00", "14.00"), hardware="rtx-4090")
    assert value_of(found.fixes[0].command, "--max-model-len") == str(14 * 8192 - 1024)
    assert any("far from ours" in note for note in found.notes)


def test_the_verdict_and_fixes_come_before_the_notes_which_do_not_repeat_them():
    printed = " ".join(repr(km.diagnose("vllm serve qwen3.5-27b --max-model-len 8K", hardware="h100")).split())
    assert printed.index("Verdict: no") < printed.rindex("vllm serve") < printed.index(" * ")
    assert printed.count("a hybrid needs a block") == 1


def test_what_a_logged_line_means_is_beside_it_and_not_a_note(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "gpt-oss-120b", "h100", "--engine", "vllm 0.36"])
    figures, *notes = " ".join(capsys.readouterr().out.split()).split(" * ")
    assert "the final pool" in figures
    assert "moves with max_model_len" in figures
    assert len(notes) == 2


def test_the_gpu_may_come_from_the_text():
    assert km.diagnose(f"GPU 0: NVIDIA H100 80GB HBM3\nvllm serve {LLAMA}").deployment.hardware.name == "h100"


@pytest.mark.parametrize(
    ("text", "hardware", "named"),
    [
        ("hello", "h100", "no launch line"),
        ("missing.log", "h100", "no such file"),
        ("logs/tp=8/bob's(1).log", "h100", "no such file"),
        ('LLM(model="org/name")', "h100", "Python code is not read"),
        ("llm=vllm.LLM('org/name')", "h100", "Python code is not read"),
        ("sgl.Engine(model_path=args.model)", "h100", "Python code is not read"),
        ("--model=org/name", "h100", "no launch line"),
        ("MODEL=org/name", "h100", "no launch line"),
        ("vllm serve", "h100", "names no model"),
        ("vllm serve $MODEL", "h100", "variable"),
        ("vllm serve /data/mine", "h100", "/data/mine"),
        ("vllm serve qwen3-8b -tp many", "h100", "--tensor-parallel-size"),
        ("vllm serve qwen3-8b --max-model-len", "h100", "--max-model-len"),
        ("vllm serve qwen3-8b --speculative-config {a:1}", "h100", "--speculative-config"),
        ("vllm serve qwen3-8b --chat-template 'x", "h100", "quote"),
        ("vllm serve qwen3-8b", None, "hardware"),
        ("vllm serve qwen3-8b -pp 2", "rtx-5080,rtx-5090", "unlike GPUs"),
        (
            "0: NVIDIA GeForce RTX 5080 16303MiB\n1: NVIDIA GeForce RTX 5090 32607MiB\nvllm serve qwen3-8b",
            None,
            "unlike",
        ),
    ],
)
def test_what_cannot_be_read_is_named(text, hardware, named):
    with pytest.raises(km.KvmathError, match=named):
        km.diagnose(text, hardware=hardware)


def test_damaged_text_gives_a_diagnosis_or_our_error():
    rng, read = random.Random(1), 0
    line = """A=1 vllm serve qwen3-8b -tp 2 --max-model-len 8K -sc '{"method":"ngram","num_speculative_tokens":2}'"""
    for _ in range(100):
        text = rng.choice([line, SIZED, SGLANG.format(fraction=0.9)])
        cut = rng.randrange(len(text))
        text = text[:cut] + rng.choice([*"'\"\\{[(,=-$ \n0", "9" * 400, ""]) + text[cut + rng.randrange(4) :]
        try:
            read += bool(repr(km.diagnose(text, model="qwen3-8b", hardware="h100")))
        except km.KvmathError:
            continue
    assert read > 50


def test_the_command_reads_a_file(tmp_path, capsys):
    (tmp_path / "server.log").write_text(REFUSED, encoding="utf-16")
    with pytest.raises(SystemExit, match="0"):
        main(["diagnose", str(tmp_path / "server.log"), "--hardware", "rtx-4090", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["logged"]["available_kv"] == {"value": 3 * 2**30, "unit": "B"}
    assert found["fixes"][0]["verdict"] == "yes"


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("qwen3-32b rtx-5090 --context 16K", "int4"),
        ("qwen3.5-27b rtx-5090 --context 32K", "--weight-dtype int4"),
        ("qwen3-8b rtx-4090 --engine sglang", "--context"),
        ("llama-3.1-8b rtx-4090 --engine vllm0.19 --enforce-eager --max-num-seqs 8", "--context"),
    ],
)
def test_fit_offers_the_same_fixes(line, first, capsys):
    def fit(flags):
        with pytest.raises(SystemExit, match="0"):
            main(shlex.split(f"fit {line} {flags} --json"))
        return json.loads(capsys.readouterr().out)

    found = fit("")
    assert found["verdict"] == "no"
    assert first in found["fixes"][0]["flags"]
    assert [fit(fix["flags"])["verdict"] for fix in found["fixes"]] == [fix["verdict"] for fix in found["fixes"]]


@pytest.mark.parametrize(
    ("line", "verdict", "heading"),
    [
        ("qwen3.5-27b h100 --context 8K", "yes", "It fits with --max-num-seqs 256"),
        ("qwen3.5-27b h100 --context 8K --max-num-seqs 64", "yes", "It fits."),
        ("qwen3-8b h100 --kv-dtype '2 bit'", "no", "It does not start: "),
    ],
)
def test_fit_gives_one_verdict_that_the_engine_bears_out(line, verdict, heading, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", *shlex.split(line)])
    printed = capsys.readouterr().out
    assert heading in printed
    assert max(printed.count(fact) for fact in ("--max-num-seqs 256", "no 2 bit KV format")) <= 1
    assert [row.split()[1] for row in printed.splitlines() if row.split()[:1] in (["fits"], ["verdict"])] == [verdict]


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve {LLAMA} --api-key MADEUP MADEUP2 --port 1",
        f"vllm serve --api-key=MADEUP,MADEUP {LLAMA}",
        f"HF_TOKEN=MADEUP vllm serve {LLAMA} --hf-token \\\n 'MADEUP 1'",
        f"docker run -e HUGGING_FACE_HUB_TOKEN=MADEUP -e HTTPS_PROXY=http://me:MADEUP@proxy vllm/vllm-openai {LLAMA}",
        f'vllm serve {LLAMA} --api-key ${{KEY:-MADEUP}} --kv-events-config \'{{"password":"MADEUP"}}\'',
        f"image: vllm/vllm-openai\nargs:\n- --model\n- {LLAMA}\n- --api-key\n- MADEUP\n",
        f'CMD ["vllm", "serve", "{LLAMA}", "--api-key", "MADEUP"]',
        f"INFO non-default args: {{'model': '{LLAMA}', 'api_key': ['MADEUP', 'MADEUP'], 'hf_token': 'MADEUP'}}\n",
        f"server_args=ServerArgs(model_path='{LLAMA}', api_key='MADEUP', context_length=131072)",
        f"INFO non-default args: {{'model': '{LLAMA}'}}\nValueError: Invalid user token: MADEUP",
        f"vllm serve {LLAMA} --api-key 'MADEUP",
        "export OPENAI_API_KEY=MADEUP; echo hello",
        'LLM(model="org/name",hf_token="MADEUP")',
        "HF_TOKEN=MADEUP.1",
    ],
)
def test_no_secret_is_repeated(text):
    try:
        found = km.diagnose(text, hardware="rtx-4090")
    except km.KvmathError as error:
        printed = str(error)
    else:
        printed = f"{found!r} {found.to_dict()}"
        assert found.fixes
    assert "MADEUP" not in printed


@pytest.mark.parametrize("before", ["", "export MINE=MADEUP\n", "MINE=MADEUP "])
def test_a_variable_that_holds_a_key_stays_as_typed(before):
    fix = km.diagnose(f'{before}vllm serve {LLAMA} --api-key "$MINE"', hardware="rtx-4090").fixes[0]
    assert '--api-key "$MINE"' in fix.command
    assert "MADEUP" not in fix.command
