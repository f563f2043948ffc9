import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("DATA_DIR", None)


def pytest_sessionstart():
    import tensorflow as tf

    # Two logical CPUs for the stock MirroredStrategy, which must be set before any test runs.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pytest_collection_finish():
    from tests.support import workers

    workers.spare_the_collector()


def pytest_sessionfinish():
    from tests.support import workers

    workers.close_all()
