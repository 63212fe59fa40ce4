PYTHON ?= python3
VENV ?= .venv
TARGET ?= aarch64
ZOO ?= build/zoo
MODELS ?= $(ZOO)
TORCH_PYTHON ?= build/zoo-env/bin/python

.PHONY: install demo serve check test test-quick mutations lint bench bench-kernels bench-ranged bench-others bench-policies bench-cuda-build bench-cross test-cross gpu gpu-test
.PHONY: gpu-kit test-triton test-triton-zoo
.PHONY: bench-faults bench-service bench-functions bench-planted bench-published bench-corpus bench-open bench-trees
.PHONY: bench-chat bench-decoders bench-speech bench-cliffs bench-corpus-speed bench-tuning bench-int8 bench-int4

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[cuda,dev,dnnl,generate,triton]'
	$(VENV)/bin/python -m compileall -q app client compiler workers
	touch $@

demo: install
	$(VENV)/bin/python examples/demo.py

serve: install
	$(VENV)/bin/kiln serve $(ARGS)

test: install | build/clients/.installed
	$(VENV)/bin/python -m pytest -n auto $(ARGS)

# The tests of `kiln host` use these real clients, which need an older protobuf and ml_dtypes than we do.
build/clients/.installed:
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install --quiet --disable-pip-version-check --no-compile kserve 'tritonclient[http]'
	touch $@

# The quick tier has some tests from each folder. It leaves out those that start PostgreSQL or S3, those that make PoCL
# build kernels, and those that make zig build a libc, which takes minutes on a new machine.
QUICK = ir spec transform frontend \
	placement/test_library.py placement/test_patterns.py placement/test_pins.py placement/test_placement.py \
	ops/test_convolution.py ops/test_elementwise.py ops/test_indexing.py ops/test_normalization.py ops/test_pooling.py \
	ops/test_products.py ops/test_quantization.py ops/test_reductions.py ops/test_shaping.py \
	lower/test_chains.py lower/test_fusion.py lower/test_mechanisms.py lower/test_memory.py lower/test_op_patterns.py \
	lower/test_schedules.py codegen/test_math.py backends/test_dnnl_fusion.py \
	bundle/test_model.py bundle/test_weights.py verify/test_compare.py verify/test_verdict.py verify/test_wrong_libraries.py \
	quantise/test_accuracy.py devices/test_schedules.py cross/test_cpus.py \
	app/test_diff.py client/test_answers.py examples/test_workflow.py release/test_data_folder.py \
	service/test_jobs.py service/test_submit.py workers/test_cache.py workers/test_leases.py \
	web/test_page.py::test_a_dropped_model_is_compiled_explained_and_downloaded \
	test_docs.py::test_the_links_resolve test_architecture_page.py test_extending_page.py
NOT_QUICK = scaled] or scaled- or postgresql or pgbouncer or opencl] or opencl-

check: lint test-quick

test-quick: install
	$(VENV)/bin/python -m pytest -n auto $(addprefix tests/,$(QUICK)) -k 'not ($(NOT_QUICK))' $(ARGS)

mutations: install
	$(VENV)/bin/python -m benchmarks.mutations $(ARGS)

# Every operator test, for another target and under emulation. `make test` has a sample of them for aarch64.
test-cross: install
	TEST_TARGET=$(TARGET) $(VENV)/bin/python -m pytest -n auto tests/ops $(ARGS)

# `make test` has a sample of these.
test-triton: install
	DEVICE='{"kind": "cuda", "arch": "sm_90"}' EMULATED=1 $(VENV)/bin/python -m pytest -n auto $(or $(ARGS),tests/ops)
	NODE_CASES=all SEEDS=$(or $(SEEDS),0..20) $(VENV)/bin/python -m pytest -n auto -m 'not gpu' -k with_triton tests/devices

test-triton-zoo: install | build/small
	$(VENV)/bin/python -m benchmarks.gpu_build build/small $(NAMES) --archs sm_90 --interpret $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The exporter needs PyTorch, and so has an environment of its own.
$(ZOO):
	$(PYTHON) -m venv build/zoo-env
	build/zoo-env/bin/pip install --quiet torch==2.13.0 transformers onnx onnxscript onnxruntime
	build/zoo-env/bin/python benchmarks/export.py $@.partial
	mv $@.partial $@

build/int8: | $(ZOO)
	$(TORCH_PYTHON) benchmarks/export.py $@.partial minilm_int8 resnet50_int8
	mv $@.partial $@

build/small: | $(ZOO)
	$(TORCH_PYTHON) benchmarks/export_seeded.py $@.partial --small --batch 2
	mv $@.partial $@

build/others: | $(ZOO)
	$(TORCH_PYTHON) benchmarks/export_others.py $@.partial
	mv $@.partial $@

# Optimum needs an older transformers than the zoo does.
build/published:
	$(PYTHON) -m venv build/optimum-env
	build/optimum-env/bin/pip install --quiet torch==2.13.0 'optimum-onnx[onnxruntime]' accelerate
	build/optimum-env/bin/python benchmarks/export_published.py $@.partial
	mv $@.partial $@

# Its one dependency beside numpy sends usage statistics, and is left out.
$(VENV)/.openvino: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps openvino
	touch $@

bench: $(VENV)/.openvino | $(MODELS)
	$(VENV)/bin/python -m benchmarks.footprint $(MODELS) $(NAMES)
	$(VENV)/bin/python -m benchmarks.speed $(MODELS) $(NAMES) $(ARGS)

bench-kernels: install | $(MODELS)
	$(VENV)/bin/python -m benchmarks.per_kernel $(MODELS) $(NAMES) $(ARGS)

bench-cliffs: install
	$(VENV)/bin/python -m benchmarks.cliffs $(NAMES) $(ARGS)

bench-ranged: install | $(ZOO)
	$(VENV)/bin/python -m benchmarks.ranged $(ZOO) minilm $(ARGS)

bench-open: install | $(ZOO)
	$(VENV)/bin/python -m benchmarks.open_sizes $(ZOO) $(ARGS)

bench-corpus: install | build/corpus
	$(VENV)/bin/python -m benchmarks.corpus.run build/corpus $(NAMES)

bench-corpus-speed: install | build/corpus
	$(VENV)/bin/python -m benchmarks.corpus.speed build/corpus $(NAMES) $(ARGS)

bench-tuning: install | $(MODELS)
	$(VENV)/bin/python -m benchmarks.tuning $(MODELS) $(NAMES) $(ARGS)

bench-trees: install | build/trees
	$(VENV)/bin/python -m benchmarks.trees build/trees $(ARGS)

bench-chat: install | build/chat
	$(VENV)/bin/python -m benchmarks.chat build/chat $(NAMES) --peer-python $(TORCH_PYTHON) $(ARGS)

bench-decoders: install | build/chat
	$(VENV)/bin/python -m benchmarks.decoders build/chat $(NAMES)

bench-int8: $(VENV)/.openvino | build/quantised
	$(VENV)/bin/python -m benchmarks.quantise $(ZOO) $(NAMES) --quantised build/quantised $(ARGS)

bench-int4: install | build/chat
	$(VENV)/bin/python -m benchmarks.quantise_chat build/chat $(ARGS)

bench-speech: install
	$(VENV)/bin/python -m benchmarks.speech $(ARGS)

bench-others: install | build/others
	$(VENV)/bin/python -m benchmarks.others build/others $(NAMES)

bench-published: install | build/published
	$(VENV)/bin/python -m benchmarks.published build/published $(NAMES)

bench-planted: install | $(ZOO) build/published
	$(VENV)/bin/python -m benchmarks.planted $(ZOO) build/published $(NAMES) $(ARGS)

bench-functions: install
	$(VENV)/bin/python -m benchmarks.functions $(ARGS)

bench-policies: install | $(ZOO)
	$(VENV)/bin/python -m benchmarks.policies $(ZOO) $(ARGS)

bench-faults: install
	$(VENV)/bin/python -m benchmarks.faults $(ARGS)

bench-service: install
	$(VENV)/bin/python -m benchmarks.service $(NAMES)

bench-cuda-build: install | $(ZOO)
	$(VENV)/bin/python -m benchmarks.gpu_build $(ZOO) $(NAMES) $(ARGS)

bench-cross: install | $(ZOO)
	$(VENV)/bin/python -m benchmarks.cross $(ZOO) $(or $(NAMES),minilm mobilenetv2) $(ARGS)

# These two need an NVIDIA card, and fail without one. Each worker of pytest holds a context on it.
gpu-test: install
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 -m gpu --require-gpu

gpu: $(VENV)/.openvino | $(ZOO)
	$(VENV)/bin/python -m benchmarks.gpu_all --torch-python $(TORCH_PYTHON) $(ARGS)

gpu-kit: install
	$(VENV)/bin/python -m benchmarks.gpu_kit build/gpu-kit $(ARGS)

build/corpus: | build/published
	$(PYTHON) -m venv build/corpus-env
	build/corpus-env/bin/pip install --quiet scikit-learn xgboost-cpu lightgbm skl2onnx onnxmltools onnxruntime \
		huggingface-hub pillow 'tokenizers>=1,<2'
	build/corpus-env/bin/python -m benchmarks.corpus.gather $@.partial build/published
	mv $@.partial $@

build/chat: | $(ZOO) build/published
	$(TORCH_PYTHON) -m pip install --quiet gguf onnx-ir onnxruntime-genai
	$(TORCH_PYTHON) benchmarks/export_chat.py $@.partial build/published
	mv $@.partial $@

# NNCF and OpenVINO are installed without the package through which they send usage statistics.
build/quantised: | $(ZOO)
	$(PYTHON) -m venv build/quantised-env
	build/quantised-env/bin/pip install --quiet huggingface-hub natsort onnx onnxruntime psutil pydot rich safetensors \
		scikit-image scikit-learn tabulate 'tokenizers>=1,<2'
	build/quantised-env/bin/pip install --quiet --no-deps nncf openvino
	build/quantised-env/bin/python -m benchmarks.export_quantised $(ZOO) $@.partial
	mv $@.partial $@

build/trees:
	$(PYTHON) -m venv build/trees-env
	build/trees-env/bin/pip install --quiet scikit-learn skl2onnx onnxmltools xgboost-cpu lightgbm treelite tl2cgen
	build/trees-env/bin/python benchmarks/export_trees.py $@.partial
	mv $@.partial $@
