# RENDER_GROUP=$(stat -c %g /dev/dri/renderD128) docker compose -f docker/compose.yaml up gpu
x-common: &common
  volumes: [cache:/cache, models:/models]
  environment: [HF_TOKEN, INTEL_SPEC_API_KEY]
  ports: ["127.0.0.1:8000:8000"]
  stop_grace_period: 130s

x-openvino: &openvino
  <<: *common
  image: intel-spec:openvino
  build: {context: .., dockerfile: docker/Dockerfile.openvino}

services:
  cpu: *openvino
  gpu:
    <<: *openvino
    devices: [/dev/dri]
    group_add: ["${RENDER_GROUP:-render}"]
  npu:
    <<: *openvino
    devices: [/dev/dri, /dev/accel/accel0]
    group_add: ["${RENDER_GROUP:-render}"]
  xpu:
    <<: *common
    image: intel-spec:xpu
    build: {context: .., dockerfile: docker/Dockerfile.xpu}
    devices: [/dev/dri]
    group_add: ["${RENDER_GROUP:-render}"]
  gaudi:
    <<: *common
    image: intel-spec:gaudi
    build: {context: .., dockerfile: docker/Dockerfile.gaudi}
    runtime: habana
    environment: [HF_TOKEN, INTEL_SPEC_API_KEY, HABANA_VISIBLE_DEVICES=all]
    cap_add: [sys_nice]
    ipc: host

volumes:
  cache:
  models:
