# On a CPU:         CORRAL_API_KEY=... docker compose up --detach
# On an NVIDIA GPU: CORRAL_API_KEY=... docker compose up --detach corral-cuda
services:
  corral: &corral
    build: .
    # command: [chat=HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M]  # what follows `corral serve`
    environment:
      CORRAL_API_KEY: ${CORRAL_API_KEY:?set it to a secret, which clients then send as their API key}
      HF_TOKEN: # passed on if it is set, for gated models
      TMPDIR: /data # since /tmp is in memory, and sound to transcribe can take gigabytes
    ports:
      - 127.0.0.1:8080:8080 # 8080:8080 opens it to other machines, past the host's firewall
    volumes:
      - data:/data
    restart: unless-stopped
    init: true
    stop_grace_period: 1m # longer than corral lets requests drain
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  corral-cuda:
    <<: *corral
    profiles: [cuda]
    build:
      context: .
      args: {BACKEND: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
