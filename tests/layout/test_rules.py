import pytest

from spmdplan.layout.cluster import find_hardware, known_hardware, recognise
from spmdplan.layout.rules import Rules, padded_shape

RULES = Rules((("mlp", ("tp",)), ("length", ("cp", "tp"))))


def test_an_axis_splits_a_tensor_once_and_the_earlier_rule_gets_it():
    assert RULES.spec(("length", "embed")) == (("cp", "tp"), ())
    assert RULES.spec(("length", "mlp")) == (("cp",), ("tp",))
    assert RULES.spec(("length", None, "length")) == (("cp", "tp"), (), ())


def test_padding_is_the_least_that_divides():
    assert padded_shape((50257, 9), (("pp", "tp"), ()), {"pp": 3, "tp": 2}) == (50262, 9)


def test_every_device_has_a_hardware_file_of_its_own_name():
    names = ["cpu", "a100-40", "a100", "h100", "h200", "b200", "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e"]
    assert {name: hardware.name for name, hardware in known_hardware().items()} == {name: name for name in names}
    assert find_hardware(" TPU v5p").name == find_hardware("v5p").name == "tpu-v5p"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
    ],
)
def test_an_attached_device_is_recognised_by_its_kind(kind, name):
    assert recognise(kind).name == name
