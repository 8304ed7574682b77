<launch>
  <arg name="params" default="$(find-pkg-share ringbatch_ros)/config/bridge.yaml"
       description="The bridge's parameter file: which topics go to which streams"/>

  <node pkg="ringbatch_ros" exec="bridge" name="ringbatch_bridge" output="screen">
    <param from="$(var params)"/>
  </node>
</launch>
