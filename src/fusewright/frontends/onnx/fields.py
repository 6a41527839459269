"""The numbers in onnx.proto, under its own names: those of the fields that are read, and of the attribute types."""


class ModelProto:
    graph, opset_import, functions = 7, 8, 25
    producer_name, domain, model_version, doc_string, metadata_props = 2, 4, 5, 6, 14


class OperatorSetIdProto:
    domain, version = 1, 2


class FunctionProto:
    name, input, output, node, opset_import, domain, attribute_proto, overload = 1, 4, 5, 7, 9, 10, 11, 13


class GraphProto:
    node, initializer, input, output, sparse_initializer = 1, 5, 11, 12, 15
    name, doc_string = 2, 10


class NodeProto:
    input, output, name, op_type, attribute, domain, overload = 1, 2, 3, 4, 5, 7, 8


class AttributeProto:
    name, type, ref_attr_name = 1, 20, 21
    f, i, s, t, g, floats, ints, strings, tp, sparse_tensor = 2, 3, 4, 5, 6, 7, 8, 9, 14, 22


class AttributeType:
    FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, SPARSE_TENSOR, TYPE_PROTO = 1, 2, 3, 4, 5, 6, 7, 8, 11, 13


class ValueInfoProto:
    name, type = 1, 2


class TypeProto:
    tensor_type, sequence_type, map_type, opaque_type, sparse_tensor_type, optional_type = 1, 4, 5, 7, 8, 9

    class TensorType:
        elem_type, shape = 1, 2


class TensorShapeProto:
    dim = 1

    class Dimension:
        dim_value, dim_param = 1, 2


class TensorProto:
    dims, data_type, name, raw_data, external_data, data_location = 1, 2, 8, 9, 13, 14
    float_data, int32_data, string_data, int64_data, double_data, uint64_data = 4, 5, 6, 7, 10, 11


class SparseTensorProto:
    values, indices, dims = 1, 2, 3


class StringStringEntryProto:
    key, value = 1, 2
