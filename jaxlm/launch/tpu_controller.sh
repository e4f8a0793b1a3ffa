#!/usr/bin/env bash
# Controls one launch from a TPU pod's first host: installs on every host, trains, and deletes the pod.
# It is shell, so that it can clean up after an install that failed. Runs in the launch's folder.
. ./controller.settings

resource() { gcloud compute tpus queued-resources "$1" "$name" "${location[@]}" --quiet "${@:2}"; }
upload() { gcloud storage cp "$@" --no-user-output-enabled; }

# Copies the log's first and last whole lines to the bucket, numbered, with the exit code if one is given.
publish() {
  {
    grep -anm 1 '' log
    head -n "$(wc -l <log)" log | grep -an '' | tail -n 500
    [ $# = 0 ] || echo "ended $1"
  } >excerpt.new
  cmp -s excerpt.new excerpt || { upload excerpt.new "$log_url" && mv excerpt.new excerpt; }
}

install() {
  local host there="$home/$launch/shared" status=0
  local -A jobs
  for host in "${hosts[@]}"; do
    tar cz -C shared . 2>/dev/null | "${ssh[@]}" "$host" \
      "mkdir -p $there && cd $there && tar xzm --skip-old-files && bash ~/$there/jaxlm/launch/tpu_install.sh" \
      >"logs/install-$host.log" 2>&1 &
    jobs[$host]=$!
  done
  for host in "${hosts[@]}"; do
    wait "${jobs[$host]}" || { status=1; echo "The install failed on $host:"; tail -n 20 "logs/install-$host.log"; }
  done
  return $status
}

train() {
  (cd shared && exec "$HOME/$home/venv/bin/python" -m jaxlm.launch.tpu_supervisor) &
  local supervisor=$!
  while kill -0 $supervisor 2>/dev/null; do
    if [ -e stop ]; then kill $supervisor; fi
    publish
    sleep "$poll_seconds"
  done
  wait $supervisor
}

all_hosts_answer() {
  local host
  for host in "${hosts[@]}"; do
    "${ssh[@]}" -oConnectTimeout=30 -oServerAliveInterval=15 "$host" true || { echo "Cannot reach $host"; return 1; }
  done
}

control() {
  echo "Installing on every host"
  publish
  code=1
  if install || { echo "Trying once more"; install; }; then
    code=75
    while [[ $code = 75 || $code = 143 ]] && [ ! -e stop ]; do
      train
      code=$?
    done
    # A lost host does not end the run: the launcher starts it again, or else the idle watch deletes the pod.
    if [ $code = 1 ] && ! all_hosts_answer; then publish; exit; fi
  fi
  [ $code != 143 ] || code=75
  # Hosts that vanish in a preemption look like a permanent failure. The launcher replaces the pod.
  if [ $code = 1 ] && [[ $(resource describe --format='value(state.state)') = SUSPEND* ]]; then exit; fi
  cp log logs/controller.log
  find logs -type f -empty -delete
  upload logs/* "${log_url%/*}/$launch/"
  publish $code || publish $code
  if [ "$deletes" = True ]; then
    for _ in 1 2 3 4 5; do resource delete --force --async && exit; sleep 30; done
    echo "The pod could not delete itself, and is still billed; run: jaxlm launch tpu stop --name=$name ${location[*]}"
    publish $code
  fi
}

# ssh may run this twice, and two launchers may race. The controller inherits the lock, and holds it until it exits.
start() {
  exec 9>../lock
  flock --wait 5 9 && [ ! -e started ] || return 0
  mkdir -p logs
  echo "Pod $uid, launch $launch, config $digest" >log
  # This proves only read access: the right to delete cannot be tried out.
  if [ "$deletes" = True ] && ! resource describe >/dev/null; then
    echo "The pod cannot read its queued resource, so it could not delete itself; give its service account roles/tpu.admin," \
      "or pass --keep" >&2
    return 1
  fi
  publish || { echo "The pod's service account cannot write to $log_url" >&2; return 1; }
  touch started
  ln -sfn "$launch" ../current
  setsid bash "$PWD/shared/jaxlm/launch/tpu_controller.sh" control >>log 2>&1 </dev/null &
}

"$1"
