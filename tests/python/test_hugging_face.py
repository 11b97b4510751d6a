"""The recipes of docs/python.md for Trainer, accelerate and generate."""

import copy

import accelerate
import pytest
import torch
import transformers as hf


@pytest.fixture
def model():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.3, **sizes)
    return hf.LlamaForCausalLM(config)


def test_the_trainer_trains_a_compiled_model(model, tmp_path):
    examples = [{"input_ids": row, "labels": row} for row in torch.randint(50, [4, 6])]
    arguments = hf.TrainingArguments(
        tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, learning_rate=0.1
    )
    reference, reports = copy.deepcopy(model), []
    model.compile(backend="graphopt", options={"fallback": False, "on_report": reports.append})
    found, expected = (
        hf.Trainer(each, arguments, train_dataset=examples).train().training_loss
        for each in (model, reference)
    )
    assert reports
    assert found == pytest.approx(expected, 1e-4)
    assert model.state_dict().keys() == reference.state_dict().keys()


def test_accelerate_prepares_a_compiled_model(model):
    reference, ids, reports = copy.deepcopy(model), torch.randint(50, [2, 6]), []
    model.compile(backend="graphopt", options={"fallback": False, "on_report": reports.append})
    accelerator = accelerate.Accelerator(cpu=True)
    loss = accelerator.prepare(model)(ids, labels=ids, use_cache=False).loss
    assert reports
    accelerator.backward(loss)
    reference(ids, labels=ids).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


def test_accelerate_still_takes_no_backend_but_those_of_its_list():
    """Once it does, the manual has a shorter recipe to give."""
    with pytest.raises(ValueError, match="DynamoBackend"):
        accelerate.Accelerator(dynamo_backend="graphopt")


def test_generate_compiles_its_decoding_step(model):
    reports = []
    # A lambda, since transformers deep-copies the options, and a bound method's list with them.
    options = {"fallback": False, "on_report": lambda report: reports.append(report)}
    settings = hf.CompileConfig(backend="graphopt", mode=None, options=options)
    settings._compile_all_devices = True
    prompt, request = torch.tensor([[5, 17, 3]]), {"min_new_tokens": 6, "max_new_tokens": 6}
    expected = model.eval().generate(prompt, **request)
    found = model.generate(
        prompt, **request, cache_implementation="static", compile_config=settings
    )
    assert len(reports) == 1
    assert torch.equal(found, expected)
