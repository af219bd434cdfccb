"""Small TensorFlow graphs, written as text."""

import sparcel as sp


def node(name, op, *inputs, **attrs):
    """Each attribute is the text of its value."""
    given = [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return " ".join([f'node {{ name: "{name}" op: "{op}"', *(f'input: "{x}"' for x in inputs), *given, "}"])


def loaded(folder, *nodes):
    (folder / "graph").write_text("\n".join(nodes))
    return sp.load(folder / "graph")


def placeholder(name, dtype="DT_INT64"):
    return node(name, "Placeholder", dtype=f"type: {dtype}")


def _dims(shape):
    return " ".join(f"dim {{ size: {size} }}" for size in shape)


def filled(name, value, *shape):
    """A constant of float32."""
    tensor = f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {_dims(shape)} }} float_val: {value} }}"
    return node(name, "Const", value=tensor)


def whole(name, *values):
    """A vector of int32."""
    listed = " ".join(f"int_val: {value}" for value in values)
    return node(name, "Const", value=f"tensor {{ dtype: DT_INT32 tensor_shape {{ {_dims([len(values)])} }} {listed} }}")


def started_from(name, first, *shape, dtype="DT_FLOAT"):
    own = node(name, "VariableV2", dtype=f"type: {dtype}", shape=f"shape {{ {_dims(shape)} }}")
    return own + node(f"{name}/Assign", "Assign", name, first)


def variable(name, value, *shape):
    return filled(f"{name}/first", value, *shape) + started_from(name, f"{name}/first", *shape)
