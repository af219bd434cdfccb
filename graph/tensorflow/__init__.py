"""TensorFlow's GraphDef and MetaGraphDef files, read with the protos that TensorBoard ships."""

from sparcel.graph.tensorflow.lowering import lower as lower
from sparcel.graph.tensorflow.reader import read as read
from sparcel.graph.tensorflow.tuning import cautions as cautions, tuned as tuned
